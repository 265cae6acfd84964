"""What `torch.compile` needs beyond `triton.compile`."""


def adapt() -> None:
    pass
