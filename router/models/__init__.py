"""From a client's name to a model, and from a model to its files, kind and size on disk.

`registry` holds the models in force, and is what the rest of the router talks to. It stands on:

    names, quants         which model a name means, and which of a repo's GGUF files
    defaults              which of an entry's request defaults its worker would ignore
    adapters              where an alias's adapter is, and whether it suits its model
    discovery, sources/   the models on disk without an entry, with one file for each place
    locate                all that a model's files tell without starting it, from these:
      weights, gguf         the weight files and their headers
      checkpoint, kind      a model for MLX: why its load would surely fail, and its kind
      command, llama_cpp    the same for a command, and the command that runs a GGUF file
      details, state        what clients are told about it, and what it keeps of a conversation
    sizing, blas          what the scheduler and a worker are told
    verdict               whether it fits, for people
    downloads             the downloads under way, each a process that runs `hub_client`, from these:
      hub_listing           which of a repo's files to fetch
      sketch, preview       the same files without their weights, and what `locate` makes of those
"""
