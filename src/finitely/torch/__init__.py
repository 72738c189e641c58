"""Everything that knows PyTorch. Importing this loads torch and nothing else."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "this part of finitely needs PyTorch; install it with `pip install torch`", name="torch"
    ) from None
