"""What PyTorch lacks. A generated module gets a copy of the source of each function that it calls."""

import torch


def largest(x: torch.Tensor, k: int, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The places and the values of the k largest. Among equals the later one is first."""
    if k == 1:
        places = x.shape[dim] - 1 - x.flip(dim).argmax(dim, keepdim=True)
    else:
        places = x.argsort(dim=dim, stable=True).flip(dim).narrow(dim, 0, k)
    return places.to(x.dtype), x.gather(dim, places)
