"""Numbers and sizes that come from tensors, the checks on them, and what happens when a check fails."""

import math

import torch
import torch.nn.functional as F
from harness import case, outcome
from torch import nn
from torch.nn.utils.rnn import pad_sequence

MASKS = [[1, 0, 1, 1, 0, 1], [0] * 6, [0, 0, 1, 0, 0, 0], [1] * 6, [1, 1, 0, 0, 0, 0], [0, 1, 1, 1, 0, 0]]


def masks():
    return [torch.tensor(mask, dtype=torch.bool) for mask in MASKS]


@case("whole", max_graphs=1)
def numbers_keep_their_python_types(opt):
    def f(x, n):
        a, b, flag = x.sum().item(), int(n.sum()), (x > 0).any().item()
        mixed = [
            a + b,
            b // 2,
            b / 2,
            b**2,
            -a,
            abs(b),
            round(a, 2),
            math.floor(a),
            flag + 1,
            not flag,
            b > 3,
        ]
        return (
            mixed,
            max(a, 0.0),
            min([b, 5, 7]),
            sum([a, a, 0.1]),
            float(n[0]),
            x * a + b,
            torch.equal(x, -x),
        )

    g = opt(f)
    return [g(torch.randn(4), torch.randint(-5, 9, (3,))) for _ in range(6)]


@case("whole", max_graphs=1)
def numbers_go_into_text_and_containers(opt):
    log = {"lines": [], "total": 0.0}

    def f(x):
        value = x.mean().item()
        log["lines"].append(f"mean {value:.2f} of {x.argmax().item():03d} " + str(x.gt(0).tolist()))
        log["last"] = value
        return {"values": x.tolist(), "scaled": x / (abs(value) + 1)}

    g = opt(f)
    return [g(torch.randn(2, 2)) for _ in range(4)], log


@case("whole", max_graphs=1)
def arithmetic_on_a_number_raises_as_in_eager(opt):
    g = opt(lambda x: x * (1 / x.sum().item()) + math.sqrt(x[0]) + x[1].item() ** 0.5)
    return [
        outcome(g, torch.tensor(x)) for x in ([1.0, 2.0], [1.0, -1.0], [-1.0, 3.0], [5.0, -4.0], [2.0, 2.0])
    ]


@case("whole", max_graphs=1)
def ints_neither_wrap_nor_divide_by_zero(opt):
    def f(x):
        a, b = x.tolist()
        return a * a * a * b % 1_000_003, a // b, 7 % len(x[x > 5])

    g = opt(f)
    return [outcome(g, torch.tensor(x)) for x in ([9, 2], [2_000_000_011, 2_000_000_033], [9, 0], [1, 2])]


@case("whole", max_graphs=1)
def longest_length_sizes_a_mask(opt):
    def f(x, lengths):
        longest = lengths.max().item()
        mask = torch.arange(longest) < lengths[:, None]
        return (x[:, :longest] * mask[..., None]).sum(1) / lengths[:, None], mask

    g = opt(f)
    return [g(torch.randn(3, 8, 2), torch.tensor(n)) for n in ([3, 8, 2], [1, 1, 1], [2, 5, 4], [7, 2, 2])]


@case("whole", max_graphs=1)
def tensor_is_a_size(opt):
    def f(x, n):
        y = torch.zeros(n, 2) + x[:n].sum()
        y[: n - 1] = 7
        return y, x.narrow(0, 0, n), x[n], F.pad(x, (n, n))

    g = opt(f)
    return [outcome(g, torch.randn(5), torch.tensor(n)) for n in (2, 4, 1, 0, 9, 3)]


@case("whole", max_graphs=1)
def experts_split_their_tokens_by_count(opt):
    experts = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def counted(x, choice):
        counts = F.one_hot(choice, 3).sum(0).tolist()
        return pad_sequence([e(g) for e, g in zip(experts, x[choice.argsort(stable=True)].split(counts))])

    g = opt(counted)
    return [g(torch.randn(7, 4), torch.randint(3, (7,))) for _ in range(8)]


@case("whole", max_graphs=1)
def selected_rows_go_through_attention(opt):
    project = nn.Linear(8, 24)

    def f(x, mask):
        rows = x[mask]
        count, width = rows.shape
        if width % 2 == 0:
            q, k, v = (part.view(count, 2, width // 2).transpose(0, 1) for part in project(rows).chunk(3, -1))
            rows = F.scaled_dot_product_attention(q, k, v).transpose(0, 1).reshape(count, width)
        return x.masked_scatter(mask[:, None], rows), mask.nonzero().squeeze(1), count

    g = opt(f)
    return [g(torch.randn(6, 8), mask) for mask in masks()]


@case("whole", max_graphs=1)
def only_the_real_count_fits(opt):
    g = opt(lambda x, mask: x[mask].view(2, 3, 5) + torch.ones(2, 3, 5))
    keep = [torch.rand(2, 7).argsort(1) < count for count in (3, 3, 4, 3)]
    return [outcome(g, torch.randn(2, 7, 5), mask) for mask in keep]


@case("any")
def data_decides_whether_a_result_is_left_out(opt):
    """Only matrices of full rank have residuals."""

    def f(a, b, driver):
        residuals = torch.linalg.lstsq(a, b, driver=driver).residuals
        return residuals.dim(), residuals.shape, residuals * 2

    g, b = opt(f), torch.randn(2, 4, 3)
    matrices = torch.ones(2, 4, 3), torch.randn(2, 4, 3)
    return [g(a, b, driver) for driver in ("gelsd", "gelsy") for a in matrices * 2]


@case("any")
def width_is_guessed_wrong(opt):
    def f(x, mask):
        rows = x[mask][:1].clamp(max=1)
        return [row.sum() for row in (rows, rows.t())[: 1 if rows.shape[0] == 1 else 2]]

    g = opt(f)
    return [g(torch.randn(6, 2), mask) for mask in masks() * 2]


@case("whole", max_graphs=1)
def write_goes_through_what_may_be_a_copy(opt):
    def f(x, n):
        x[:, : n.item()].contiguous().add_(1)
        return x * 2

    g, x = opt(f), torch.zeros(2, 3)
    return [g(x, torch.tensor(n)) for n in (2, 3, 1, 3)], x


@case("whole", max_graphs=1)
def constants_decide_through_tensors(opt):
    def f(x):
        shapes = torch.tensor([[2, 3], [1, 4]])
        parts = x.split(shapes.prod(1).tolist())
        if shapes.sum() > 4:
            parts = [part.view(h, w).sum(0) for part, (h, w) in zip(parts, shapes.tolist())]
        return torch.cat(parts), [x + i for i in range(int(torch.ones(2).sum()))]

    return opt(f)(torch.randn(10))


@case("any")
def constant_tensor_is_written_before_it_is_read(opt):
    def f(x):
        total, same = torch.zeros(2), torch.ones(())
        total[:1] += x.sum()
        return x + 1 if total.sum() > 0 else x - 1, same.to(x).item(), torch.rand(()).sub_(2).lt(0).item()

    g = opt(f)
    return g(torch.ones(2)), g(-torch.ones(2))


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("margin", torch.tensor(2))
        self.register_buffer("is_ready", torch.tensor(True))

    def forward(self, x):
        x = F.pad(x, (self.margin - 1, self.margin))
        if not self.is_ready:
            self.is_ready.fill_(True)
            x = x + 1
        return x[: x.shape[0] // 2]


@case("whole", max_graphs=1)
def buffers_hold_settings(opt):
    g = opt(Padded())
    return [g(torch.randn(3)) for _ in range(3)]


@case("partial", max_graphs=8, min_ops=224)
def settings_in_buffers_change(opt):
    module = Padded()
    g, results = opt(module), []
    for step in range(40):
        module.margin.data += 1
        module.is_ready.data.fill_(step % 3 > 0)
        results.append(g(torch.randn(3)))
    return results, module.is_ready


@case("whole", max_graphs=2)
def layer_is_never_dropped(opt):
    def f(x, rate):
        return x if torch.rand([]) < rate else x * 2

    g = opt(f)
    return [g(torch.ones(2), 0.0) for _ in range(3)], torch.rand(1)


@case("whole", max_graphs=1)
def checks_raise_their_own_errors(opt):
    def f(x):
        if x.isnan().any() or not torch.all(x < 10):
            raise ValueError(f"bad input {x}")
        torch._check(x.min().item() > -5, lambda: "too small")
        assert x.sum() != 0 and x.max().item() != 3
        return x + torch.rand(2)

    g = opt(f)
    inputs = [[1.0, 2.0], [math.nan, 0.0], [11.0, 0.0], [-6.0, 1.0], [1.0, -1.0], [3.0, 1.0], [2.0, 2.0]]
    return [outcome(g, torch.tensor(x)) for x in inputs]


@case("whole", max_graphs=2)
def check_fails_after_a_write(opt):
    seen = []

    def layer(x, cache, index):
        cache[index] += x.sum()
        seen.append(x * 2)
        count = x.gt(0).sum().item()
        try:
            assert count > index, f"layer {index} has {count}"
        finally:
            seen.append(count)
        return x + torch.rand(3) * 1e-3

    def f(x, cache):
        with torch.no_grad():
            for index, (scale, _) in enumerate(zip([1.0, 2.0, 3.0], "abc", strict=True)):
                x = layer(x * scale, cache, index)
        return x

    g, cache = opt(f), torch.zeros(3)
    inputs = [[1.0, 1.0, 1.0], [-1.0, 1.0, 1.0], [-1.0, -1.0, -1.0], [2.0, 2.0, 2.0]]
    return [outcome(g, torch.tensor(x), cache) for x in inputs], cache, seen, torch.is_grad_enabled()


@case("whole", max_graphs=1)
def library_check_fails_after_a_write(opt):
    def f(steps, scale):
        steps += 1
        doubled = scale * 2
        try:
            return torch.distributions.Normal(steps * 1.0, doubled + 1, validate_args=True).entropy()
        except ValueError as error:
            return doubled, str(error)

    g, steps = opt(f), torch.zeros(2)
    return [g(steps, torch.full((2,), scale)) for scale in (1.0, -1.0, 2.0, -3.0)], steps


@case("whole", max_graphs=1)
def operation_fails_in_a_later_stage(opt):
    def f(x, mask, index, total):
        total += 1
        early = x * 3
        rows = x[mask] + 1
        try:
            return rows[index].sum()
        except IndexError:
            return early, rows

    g, total = opt(f), torch.zeros(())
    return [g(torch.randn(6), mask, torch.tensor([0, 1]), total) for mask in masks()], total


@case("partial", max_graphs=4, min_ops=48)
def branch_on_a_number_breaks_once(opt):
    def f(x):
        peak = x.max().item()
        if peak > 1:
            return x / peak
        return x * peak

    g = opt(f)
    return [g(torch.randn(4) * 2) for _ in range(12)]


@case("any")
def array_of_one_element(opt):
    return opt(lambda x: x.sum().numpy().tolist())(torch.ones(2))


@case("whole")
def handler_sees_a_number_after_a_write(opt):
    def f(x, index):
        place = x.argmax().item() % 9
        x += 1
        try:
            return x[index]
        except IndexError:
            return place

    g = opt(f)
    return [g(torch.randn(4), torch.tensor([i])) for i in (1, 7)]


@case("any")
def identity_and_keys_of_numbers(opt):
    def f(x):
        flag, n = x.any().item(), x.sum().item()
        return flag is True, {1: "a", 2: "b"}.get(n), [0] * n, n in (1, 3), isinstance(n, int), list(range(n))

    g = opt(f)
    return [g(torch.tensor(x)) for x in ([1, 0], [0, 0], [1, 1], [2, 1])]


@case("whole", max_graphs=1)
def operators_that_read_their_data(opt):
    def f(x, labels):
        return torch.cov(x), x.quantile(0.3), F.one_hot(labels), torch.linalg.cholesky(x @ x.T + torch.eye(3))

    g = opt(f)
    return [g(torch.randn(3, 5), torch.randint(4, (3,))) for _ in range(4)]
