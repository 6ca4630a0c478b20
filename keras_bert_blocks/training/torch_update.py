"""Adam on PyTorch, for all the weights together.

PyTorch launches a kernel for each op, and a dozen ops for each weight would be most of a step. Its
`_foreach` functions, which are documented despite their names, take a whole list in one launch.
"""

import torch


def clipped(gradients: list[torch.Tensor], largest_norm: float) -> list[torch.Tensor]:
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    return list(torch._foreach_mul(gradients, largest_norm / norm.clamp(min=largest_norm)))


@torch.no_grad()
def decay(weights: list[torch.Tensor], kept: torch.Tensor) -> None:
    if weights:
        torch._foreach_mul_(weights, kept)


@torch.no_grad()
def adam(
    weights: list[torch.Tensor],
    gradients: list[torch.Tensor],
    means: list[torch.Tensor],
    squares: list[torch.Tensor],
    *,
    rate: torch.Tensor,
    speeds: list[float],
    epsilons: list[float],
    betas: tuple[float, float],
) -> None:
    """Updates the weights and both moments in place. A weight's rate is `rate` times its speed."""
    torch._foreach_lerp_(means, gradients, 1 - betas[0])
    torch._foreach_mul_(squares, betas[1])
    torch._foreach_addcmul_(squares, gradients, gradients, 1 - betas[1])
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, epsilons)
    # The rate stays on the device, since reading it would wait for the step. A rate of 0 gives
    # infinite divisors here, and so no change.
    torch._foreach_div_(roots, rate)
    torch._foreach_addcdiv_(weights, means, roots, [-speed for speed in speeds])
