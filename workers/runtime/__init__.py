"""What every built-in worker has, whatever its kind: its life, its server, its errors and its share of the budget."""
