"""The samples of PyTorch's OpInfo database, as workloads. Only a worker imports the files of this folder."""
