"""Networks of the zoo that no library has, each typical of a family of models."""

import torch
from torch import nn


def unit(before: int, after: int, size: int = 1, stride: int = 1) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(before, after, size, stride, size // 2, bias=False),
        nn.BatchNorm2d(after),
        nn.SiLU(),
    )


class SplitStage(nn.Module):  # type: ignore[misc]
    def __init__(self, before: int, after: int, count: int) -> None:
        super().__init__()
        half = after // 2
        self.enter, self.leave = unit(before, after), unit(half * (2 + count), after)
        self.blocks = nn.ModuleList(
            nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(count)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = list(self.enter(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):  # type: ignore[misc]
    """A small one-stage detector: split stages, pooled context, a pyramid, and boxes from distributions."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(unit(3, 16, 3, 2), unit(16, 32, 3, 2), SplitStage(32, 32, 1))
        self.down = nn.ModuleList(
            nn.Sequential(unit(n, 2 * n, 3, 2), SplitStage(2 * n, 2 * n, 2)) for n in (32, 64, 128)
        )
        self.narrow, self.widen = unit(256, 128), unit(512, 256)
        self.up = nn.ModuleList([SplitStage(384, 128, 1), SplitStage(192, 64, 1)])
        self.heads = nn.ModuleList(
            nn.Sequential(unit(n, 80, 3), unit(80, 80, 3), nn.Conv2d(80, 144, 1))
            for n in (256, 128, 64)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [self.stem(x)]
        for stage in self.down:
            levels.append(stage(levels[-1]))
        pooled = [self.narrow(levels.pop())]
        for _ in range(3):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        maps = [self.widen(torch.cat(pooled, 1))]
        for stage in self.up:
            maps.append(
                stage(
                    torch.cat(
                        [nn.functional.interpolate(maps[-1], scale_factor=2.0), levels.pop()], 1
                    )
                )
            )
        sides, classes = torch.cat(
            [head(m).flatten(2) for head, m in zip(self.heads, maps)], 2
        ).split([64, 80], 1)
        boxes = (sides.unflatten(1, (4, 16)).softmax(2) * torch.arange(16.0)[:, None]).sum(2)
        return torch.cat([boxes, classes.sigmoid()], 1)


class Recurrent(nn.Module):  # type: ignore[misc]
    def __init__(self, layers: nn.Module, width: int) -> None:
        super().__init__()
        self.layers, self.head = layers, nn.Linear(width, 40)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.layers(x)[0]).log_softmax(-1)


class Ranker(nn.Module):  # type: ignore[misc]
    """A recommender: a table for each field, attention over a history, and pairwise products."""

    def __init__(self) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(20000, 16) for _ in range(27))
        self.bottom = nn.Sequential(nn.Linear(13, 64), nn.ReLU(), nn.Linear(64, 16))
        self.interest = nn.Sequential(nn.Linear(64, 36), nn.Sigmoid(), nn.Linear(36, 1))
        self.top = nn.Sequential(
            nn.Linear(394, 256), nn.ReLU(), nn.Linear(256, 64), nn.ReLU(), nn.Linear(64, 1)
        )
        self.register_buffer("pairs", torch.triu_indices(28, 28, 1))

    def forward(
        self, dense: torch.Tensor, ids: torch.Tensor, history: torch.Tensor
    ) -> torch.Tensor:
        fields = [table(ids[:, n]) for n, table in enumerate(self.tables[:26])]
        past = self.tables[26](history)
        item = fields[0][:, None].expand_as(past)
        weights = self.interest(torch.cat([past, item, past - item, past * item], 2)).softmax(1)
        base = self.bottom(dense)
        stacked = torch.stack([base, (weights * past).sum(1), *fields], 1)
        products = (stacked @ stacked.transpose(1, 2))[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([base, products * 0.1], 1)).sigmoid()


class GraphNet(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(128, 64) for _ in range(3))

    def forward(self, x: torch.Tensor, edges: torch.Tensor) -> torch.Tensor:
        for layer in self.layers:
            summed = torch.zeros_like(x).scatter_add(
                0, edges[1][:, None].expand(-1, 64), x[edges[0]]
            )
            x = layer(torch.cat([x, summed], 1)).relu()
        return x
