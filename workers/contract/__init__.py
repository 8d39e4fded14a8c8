"""What the router and the workers share. The router imports these modules, so they use only the standard library."""
