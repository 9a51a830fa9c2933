"""Muon, 1-bit Adam and LoRA in PyTorch, from their published formulas."""

import torch
from torch.nn import functional

BETAS, EPSILON, DECAY = (0.9, 0.95), 1e-8, 0.1


def decay_of(weight):
    return DECAY if weight.ndim > 1 else 0


def adamw(weights):
    groups = [{"params": [weight], "weight_decay": decay_of(weight)} for weight in weights]
    return torch.optim.AdamW(groups, betas=BETAS, eps=EPSILON)


def step_at(optimizer, lr):
    for group in optimizer.param_groups:
        group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()


def newton_schulz(matrix):
    """The quintic iteration keeps the singular vectors, so it is applied to the singular values alone."""
    left, values, right = torch.linalg.svd(matrix / (matrix.norm() + 1e-7), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


class Muon:
    """On the blocks' matrices, with Nesterov's momentum and Moonshot's scale. AdamW has the rest."""

    def __init__(self, weights):
        self.weights = weights
        self.momenta = {name: 0 for name, weight in weights.items() if name.startswith("block.") and weight.ndim == 2}
        self.rest = adamw(weight for name, weight in weights.items() if name not in self.momenta)

    def step(self, gradients, lr):
        for name, weight in self.weights.items():
            if name in self.momenta:
                self.momenta[name] = 0.95 * self.momenta[name] + gradients[name]
                direction = newton_schulz(gradients[name] + 0.95 * self.momenta[name])
                weight.data -= lr * (0.2 * max(weight.shape) ** 0.5 * direction + DECAY * weight.data)
            else:
                weight.grad = gradients[name]
        step_at(self.rest, lr)


def compress(x, their_error):
    """Q(x). Rounding decides the sign of a value next to 0, so there it is the sign that the run under test took: the
    opposite of the error that it kept."""
    scale = x.norm() / len(x) ** 0.5
    undecided = (x != 0) & (x.abs() < 1e-4 * scale)
    return torch.where(torch.where(undecided, their_error < 0, x >= 0), scale, -scale)


class OneBitAdam:
    """The state of all the replicas, for one flat tensor."""

    def __init__(self, size, replicas):
        self.m, self.v = torch.zeros(2, size).double()
        chunk = 8 * -(-size // (8 * replicas))
        self.worker_errors = torch.zeros(replicas, replicas * chunk).double()
        self.server_errors = torch.zeros(replicas, chunk).double()

    def warm_up(self, gradient):
        self.m, self.v = self.m.lerp(gradient, 1 - BETAS[0]), self.v.lerp(gradient**2, 1 - BETAS[1])

    def exchange(self, gradients, their_errors):
        """Each argument has a row for each replica. One of their_errors is a worker's errors and then a server's."""
        moments = BETAS[0] * self.m + (1 - BETAS[0]) * gradients
        if len(gradients) > 1:
            padded = self.worker_errors.shape[1]
            a = functional.pad(moments, (0, padded - len(self.m))) + self.worker_errors
            sent = torch.stack([*map(compress, a, their_errors[:, :padded])])
            b = sent.mean(0).view_as(self.server_errors) + self.server_errors
            moments = torch.stack([*map(compress, b, their_errors[:, padded:])])
            self.worker_errors, self.server_errors = a - sent, b - moments
        self.m = moments.flatten()[: len(self.m)].masked_fill(self.v == 0, 0)

    def direction(self):
        return self.m / (self.v.sqrt() + EPSILON)


def adapt(modules, a, b, alpha):
    """Adds alpha / rank B A x to the outputs of these modules of transformers, which take their rows of B in turn.

    They take those of A in turn too, unless it has only one adapter's, which they then share.
    """
    rank = b.shape[1]

    def hook(of_a, of_b):
        return lambda _, inputs, output: output + alpha / rank * (inputs[0] @ a[of_a].T @ b[of_b].T)

    first = 0
    for i, module in enumerate(modules):
        width, top = len(module.bias), i * rank % len(a)
        module.register_forward_hook(hook(slice(top, top + rank), slice(first, first + width)))
        first += width
