"""From a client's name to a model, and from a model to its files, kind and size on disk.

`registry` holds the models in force, and is what the rest of the router talks to. It stands on:

    names, routes             which model a name means, and whether it serves a route
    discover, discovery       which models are on disk without an entry, and the search for them while it runs
    prepared                  what a new configuration needs before it is put in force
    locate                    all that a model's files tell without starting it, from these:
      hub, weights, gguf        the hub's cache and the weight files
      detect                    its kind
      builtin, command          why a load would surely fail
      details                   what clients are told about it
    in_use                    keeps `rm` from the files of a loaded model
    llama_cpp                 the command that runs a GGUF file
    sizing, blas, plan        what the scheduler and a worker are told
    downloads, download       the process that fetches a model, and what runs in it
    resume                    going on with a file after an interruption
"""
