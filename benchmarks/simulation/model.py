"""A small GPT whose weights are one flat row for each island, so that all islands step at once."""

import math

import torch
import torch.nn.functional as F

WIDTH, HEAD_WIDTH, LAYERS, CONTEXT = 64, 32, 2, 32


class Gpt:
    def __init__(self, vocabulary):
        square = WIDTH, WIDTH
        self.shapes = {
            "tokens": (vocabulary, WIDTH),
            "positions": (CONTEXT, WIDTH),
            "head": (vocabulary, WIDTH),
            "norm": (WIDTH,),
        }
        block = {"norm1": (WIDTH,), "q": square, "k": square, "v": square, "out": square}
        block |= {"norm2": (WIDTH,), "up": (4 * WIDTH, WIDTH), "down": (WIDTH, 4 * WIDTH)}
        for layer in range(LAYERS):
            self.shapes |= {f"{layer}.{name}": shape for name, shape in block.items()}

    def initial(self, generator):
        """Weights at a scale that trains well. From smaller ones, noise would seem to help."""

        def tensor(name, shape):
            if len(shape) == 1:
                return torch.ones(shape)
            scale = 0.3 if name in ("tokens", "positions") else 0.6 / math.sqrt(shape[1])
            return scale * torch.randn(shape, generator=generator)

        return torch.cat([tensor(*item).flatten() for item in self.shapes.items()])

    def split(self, flat):
        """Views of each tensor by name, with the islands as the first dimension."""
        parts = flat.split([math.prod(shape) for shape in self.shapes.values()], dim=1)
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: part.unflatten(1, shape) for (name, shape), part in pairs}

    def loss(self, flat, rows):
        """The sum of the islands' mean losses. `rows` is islands x batch x (CONTEXT + 1)."""
        weights, (islands, batch, _) = self.split(flat), rows.shape

        def linear(x, name):
            return torch.bmm(x, weights[name].mT)

        def norm(x, name):
            return F.layer_norm(x, (WIDTH,)) * weights[name][:, None]

        def heads(x):
            return x.view(islands * batch, CONTEXT, -1, HEAD_WIDTH).transpose(1, 2)

        tokens = weights["tokens"]
        first_token = tokens.shape[1] * torch.arange(islands)[:, None, None]
        x = F.embedding(rows[..., :-1] + first_token, tokens.reshape(-1, WIDTH))
        x = (x + weights["positions"][:, None]).flatten(1, 2)
        for layer in range(LAYERS):
            normed = norm(x, f"{layer}.norm1")
            q, k, v = (heads(linear(normed, f"{layer}.{name}")) for name in "qkv")
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + linear(mixed.transpose(1, 2).reshape(x.shape), f"{layer}.out")
            hidden = F.relu(linear(norm(x, f"{layer}.norm2"), f"{layer}.up"))
            x = x + linear(hidden, f"{layer}.down")
        logits = linear(norm(x, "norm"), "head")
        return islands * F.cross_entropy(logits.flatten(0, 1), rows[..., 1:].flatten())
