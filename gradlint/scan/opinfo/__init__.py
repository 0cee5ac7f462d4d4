"""The cases of `--profile ops`. Only torch can list them, so a worker does."""
