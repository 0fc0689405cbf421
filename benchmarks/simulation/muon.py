"""Muon for all islands at once. torch's takes one matrix at a time, and computes in BF16."""

import torch

BETA = 0.95
QUINTIC = 3.4445, -4.775, 2.0315


class Muon:
    """Steps the hidden matrices, and clears their gradients so that AdamW only decays them."""

    def __init__(self, model, weights):
        self.model, self.weights, self.momentum = model, weights, torch.zeros_like(weights)

    @torch.no_grad()
    def step(self, lr):
        weights, gradient = self.weights, self.weights.grad
        nesterov = gradient.lerp(self.momentum.lerp_(gradient, 1 - BETA), BETA)
        matrices, gradients, updates = map(self.model.split, (weights, gradient, nesterov))
        for name, matrix in matrices.items():
            if matrix.ndim == 3 and name[0].isdigit():
                # This factor gives a step the RMS of AdamW's.
                matrix -= lr * 0.2 * max(matrix.shape[1:]) ** 0.5 * orthogonalize(updates[name])
                gradients[name].zero_()


def orthogonalize(matrices):
    """Five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalize(matrices.mT).mT
    (a, b, c), x = QUINTIC, matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x
