"""torch.compile(backend="cortado") against eager PyTorch, on the CPU and on any GPU."""

import contextlib
import copy
import io
import os
import tempfile
import unittest
from unittest import mock

import cortado

try:
    import cortado.torch
    import torch
    import torch.distributed
    import torch.utils.checkpoint
    from cortado._compile import program
    from torch import nn
    from torch.nn import functional as F
except ImportError:
    raise unittest.SkipTest("PyTorch is not installed") from None


class Block(nn.Module):
    """Some layers, and a function of them and the inputs."""

    def __init__(self, function=None, **layers):
        super().__init__()
        self.function = function
        usual = {"conv": nn.Conv2d(4, 4, 3, padding=1), "norm": nn.BatchNorm2d(4)}
        for name, layer in (layers or usual).items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def small_net():
    return nn.Sequential(
        *(nn.Conv2d(4, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True)),
        *(nn.Conv2d(8, 8, 3, 2, bias=False), nn.BatchNorm2d(8, momentum=0.3), nn.SiLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)),
    )


def loss_of(outputs):
    """Each value weighs something else."""
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    ramps = [torch.arange(y.numel(), device=y.device).cos().view(y.shape) for y in outputs]
    return sum((y * ramp).sum() for y, ramp in zip(outputs, ramps, strict=True))


def step(model, *inputs):
    """The outputs, and the gradients of the inputs. It adds to those of the parameters."""
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    outputs = model(*inputs)
    loss_of(outputs).backward()
    return outputs, [x.grad for x in inputs]


def explain(model, *inputs):
    with contextlib.redirect_stdout(io.StringIO()):
        return cortado.torch.explain(model, *inputs)


def train_on_a_rank(rank, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", world_size=2, rank=rank)
    results = []
    for compiled in False, True:
        torch.manual_seed(0)
        # Its weights fill several buckets, between which Dynamo cuts the graph.
        net = nn.Sequential(small_net(), nn.Linear(3, 600), nn.Linear(600, 600), nn.Linear(600, 2))
        whole = Block(lambda m, x: m.net(x), net=net)
        model = nn.parallel.DistributedDataParallel(whole, bucket_cap_mb=1)
        sgd = torch.optim.SGD(net.parameters(), 0.01)
        run = torch.compile(model, backend="cortado") if compiled else model
        token = program.observed.set(programs := [])
        torch.manual_seed(1 + rank)
        for _ in range(3):
            sgd.zero_grad()
            with model.no_sync():
                step(run, torch.randn(2, 4, 6, 6))
            step(run, torch.randn(2, 4, 6, 6))
            sgd.step()
        program.observed.reset(token)
        regions = sum(isinstance(x, program.Region) for each in programs for x in each.parts)
        results.append((net.state_dict(), regions))
    torch.save(results, f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


class OnCpu(unittest.TestCase):
    device = "cpu"

    def setUp(self):
        torch.manual_seed(1)
        torch.set_num_threads(1)
        torch.backends.cudnn.allow_tf32 = False

    def randn(self, *shape, **kind):
        return torch.randn(*shape, device=self.device, **kind)

    def assert_close(self, got, want, tolerance=1e-4):
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance)

    def compare(self, model, scenario, *inputs, tolerance=1e-4, **options):
        """Runs the scenario on the model and on a compiled copy. Returns the programs that ran."""
        torch.compiler.reset()
        results, programs = [], []
        for compiled in False, True:
            own = copy.deepcopy(model).to(self.device)
            given = copy.deepcopy(inputs) or [self.randn(3, 4, 6, 6, generator=self.generator())]
            torch.manual_seed(2)
            token = program.observed.set(programs)
            run = torch.compile(own, backend="cortado", **options) if compiled else own
            result = scenario(run, *given)
            program.observed.reset(token)
            gradients = {name: x.grad for name, x in own.named_parameters()}
            results.append((result, gradients, own.state_dict(), given, self.randn(1)))
        self.assert_close(results[1], results[0], tolerance)
        return programs

    def generator(self):
        return torch.Generator(self.device).manual_seed(3)

    def regions_of(self, programs):
        return [x for each in programs for x in each.parts if isinstance(x, program.Region)]

    def check(self, model, *inputs, scenario=step, regions=1, **options):
        programs = self.compare(model, scenario, *inputs, **options)
        self.assertEqual(len(set(self.regions_of(programs))), regions, programs[0].refusal)
        return programs

    def left_to_pytorch(self, programs):
        return [
            str(getattr(node.target, "__name__", node.target))
            for each in programs
            for node in each.reasons
            if not node.meta["stored"]
        ]

    # Operators

    def test_each_layer(self):
        image, tokens = (2, 4, 6, 7), (2, 5, 8)
        for layer, shape in [
            (nn.Conv1d(4, 6, 4, padding="same", dilation=3), (2, 4, 11)),
            (nn.Conv2d(4, 8, (3, 2), (2, 1), (1, 0), groups=2, bias=False), image),
            (nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"), image),
            (nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"), image),
            (nn.Conv3d(2, 4, 2, (1, 2, 1), "valid"), (2, 2, 4, 5, 3)),
            (nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), image),
            (nn.Linear(8, 3), tokens),
            (nn.Linear(8, 1, bias=False), (8,)),
            (nn.BatchNorm1d(5, eps=0.1, momentum=1.0), tokens),
            (nn.BatchNorm2d(4, affine=False), image),
            (nn.BatchNorm2d(4, track_running_stats=False), image),
            (nn.BatchNorm2d(4).eval(), image),
            (nn.LayerNorm((5, 8)), tokens),
            (nn.LayerNorm(8, elementwise_affine=False), tokens),
            (nn.RMSNorm(8), tokens),
            (nn.GroupNorm(2, 4), image),
            (nn.InstanceNorm2d(4), image),
            (nn.MaxPool2d(3, 2, 1, ceil_mode=True), image),
            (nn.MaxPool1d(2), tokens),
            (nn.AvgPool2d(3, 2, 1, ceil_mode=True), image),
            (nn.AvgPool2d((2, 3), 1, 1, count_include_pad=False), image),
            (nn.AdaptiveAvgPool2d((3, 1)), image),
            (nn.Upsample(scale_factor=2), image),
            (nn.Upsample((9, 5), mode="bilinear"), image),
            (nn.Upsample((9, 5), mode="bilinear", align_corners=True), image),
            (nn.PixelShuffle(2), image),
            (nn.ConstantPad2d((1, -1, 0, 2), 3.0), image),
            (nn.PReLU(4), image),
            (nn.PReLU(), tokens),
            (nn.Dropout(0.3), image),
            (nn.Dropout2d(), image),
            (nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), tokens),
        ]:
            with self.subTest(str(layer)):
                for values in layer.state_dict().values():
                    values.copy_(values + torch.rand(values.shape))
                model = Block(lambda m, x: m.layer(x), layer=layer)
                self.assertEqual(self.left_to_pytorch(self.check(model, self.randn(shape))), [])

    def test_each_function_has_the_same_slope_at_its_kinks(self):
        def all_of_them(_, x):
            activations = F.relu, F.relu6, F.hardsigmoid, F.hardswish, F.silu, F.mish, F.gelu
            activations += F.elu, F.leaky_relu, F.softplus, torch.tanh, torch.sigmoid, torch.abs
            activations += torch.erf, torch.sin, torch.cos, torch.square, nn.ReLU6(), F.hardtanh
            clipped = x.clamp(min=0), x.clamp(-3, 3), F.gelu(x, approximate="tanh")
            return *(f(x) for f in activations), *clipped, x.expand(2, -1).amax(0)

        x = torch.tensor([-7, -3, -1, 0, 0.5, 3, 6, 6.5], device=self.device)
        self.assertEqual(self.left_to_pytorch(self.check(Block(all_of_them), x)), [])

    def test_arithmetic_and_views(self):
        for function in [
            lambda x, y: torch.add(x, y, alpha=3) - 2 / (1 + y**2) + (1 - x) * -y,
            lambda x, y: (x * x + 1).rsqrt().log() + (y.exp() + 1).sqrt().reciprocal(),
            lambda x, y: x.sum((0, -1), keepdim=True) * y.mean() + x.mean(1).sum(),
            lambda x, y: (x @ y.transpose(-1, -2)).softmax(-1) @ F.log_softmax(y, 1),
            lambda x, y: x[1, ..., None, 1::2] * y[-1, :, :, :2, None].permute(0, 1, 3, 2),
            lambda x, y: torch.cat(x.chunk(2, 1)[::-1], 1) + torch.stack(y.unbind(2), -2),
            lambda x, y: x.roll((1, -2), (1, 3)).flatten(1).t() * y.reshape(2, -1).T,
            lambda x, y: x.split([1, 3], dim=-1)[0].expand_as(y).contiguous().view_as(x) * y,
            lambda x, y: F.scaled_dot_product_attention(x, y, x * y, is_causal=True, scale=0.3),
        ]:
            with self.subTest(line=function.__code__.co_firstlineno):
                model = Block(lambda _, x, y, f=function: f(x, y))
                programs = self.check(model, *self.randn(2, 2, 4, 3, 4))
                self.assertEqual(self.left_to_pytorch(programs), [])

    def test_masks(self):
        def masked(_, x, mask):
            y = F.scaled_dot_product_attention(x, x, x, mask)
            return torch.where(mask, y, 0.5).masked_fill(mask[0], -2)

        mask = torch.eye(4, device=self.device).bool() | (self.randn(4, 4) > 0)
        self.check(Block(masked), self.randn(2, 2, 4, 4), mask)
        learnt = Block(lambda _, x, mask: F.scaled_dot_product_attention(x, x, x, mask) * 2)
        self.check(learnt, self.randn(2, 2, 4, 4), self.randn(4, 4))

    # What it cannot take

    def test_pytorch_runs_the_rest_and_explain_says_why(self):
        def function(m, x):
            return m.norm(F.max_pool2d(m.conv(x).cumsum(1), 2, dilation=2)).relu()

        model, x = Block(function).to(self.device), self.randn(3, 4, 6, 6)
        self.check(model, regions=2)
        before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
        found = explain(model, x)
        self.assert_close((model.state_dict(), torch.get_rng_state()), before, 0)
        self.assertEqual((found.regions, found.our_operations, found.share), (2, 3, 1))
        self.assertEqual(found.flops, 2 * x.numel() * 4 * 9)
        self.assertEqual(found.reasons["Cortado has no layer for it"], ["cumsum"])
        self.assertRegex(found.text, r"max_pool2d in compile_test.py:\d+: it has a dilation")
        self.assertIn("2 operations, from batch_norm in norm to relu in", found.text)

    def test_what_the_importer_refuses(self):
        model = Block(lambda m, x: m.conv(x.tanh()).sigmoid())
        (only,) = self.check(model, self.randn(4, 6, 6), regions=2)
        self.assertIn("spatial axes", " ".join(only.reasons.values()))

    def test_graph_breaks(self):
        def function(m, x):
            y = m.norm(m.conv(x))
            if y.sum() > -1000:
                y += x
            torch._dynamo.graph_break()
            return m.conv(y.relu_())

        programs = self.compare(Block(function), step)
        self.assertGreaterEqual(len(self.regions_of(programs)), 3)

    def test_calls_with_several_results_or_graphs_of_their_own(self):
        def several(m, x):
            largest, places = m.conv(x).max(1, keepdim=True)
            return m.norm(x * largest + places).topk(2).values

        def inner_checkpoint(m, x):
            return m.norm(torch.utils.checkpoint.checkpoint(m.conv, x.tanh(), use_reentrant=False))

        def data_dependent(m, x):
            y = m.conv(x)
            return y[y > 0].sum() + y.mean().item()

        self.check(Block(several), regions=3)
        self.check(Block(inner_checkpoint), regions=2)
        self.compare(Block(data_dependent), step)
        with torch._dynamo.config.patch(
            capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
        ):
            self.check(Block(data_dependent), regions=0)

    def test_odd_types_and_sizes(self):
        self.check(small_net().double(), self.randn(3, 4, 6, 6).double(), regions=0)
        self.check(Block(lambda m, x: m.conv(x)), self.randn(0, 4, 6, 6), regions=0)
        for dtype in torch.bfloat16, torch.float16:
            x = self.randn(3, 4, 6, 6, dtype=dtype)
            self.check(small_net().to(dtype), x, tolerance=8 * torch.finfo(dtype).eps)
        pixels = torch.arange(144, device=self.device, dtype=torch.uint8).view(1, 4, 6, 6)
        self.check(Block(lambda m, x: (m.conv(x / 255), x // 2)), pixels)
        self.check(Block(lambda m, x: m.conv(torch.fft.fft(x).imag)))
        self.check(Block(lambda m, x: (x * 1000).half().float() + 1), regions=2, tolerance=0)

    def test_a_fault_of_the_model_is_reported(self):
        for x in self.randn(2, 5, 6, 6), self.randn(2, 4, 6, 6).half():
            model = torch.compile(small_net().to(self.device), backend="cortado")
            self.assertRaises(RuntimeError, model, x)

    def test_other_autograd_features(self):
        class Reverse(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x.clone())
            backward = staticmethod(lambda ctx, dy: -dy)

        def hooked(m, x):
            y = m.conv(x)
            z = y.tanh()
            y.register_hook(lambda dy: 3 * dy)
            return z + y

        def frozen_part(m, x):
            with torch.no_grad():
                y = m.conv(x)
            return m.conv(y) + m.conv(x).detach()

        self.check(Block(lambda m, x: m.conv(Reverse.apply(m.conv(x)))), regions=2)
        self.check(Block(hooked), regions=2)
        self.check(Block(frozen_part), regions=3)
        slope = torch.func.grad(lambda x: x.sin().sum())
        self.check(Block(lambda m, x: m.conv(slope(x))), regions=0)

    # Aliases

    def test_writes_in_place(self):
        def through_a_view(m, x):
            y = m.conv(x)
            y[:, :2].mul_(2)
            y[:, 3] = x[:, 0]
            return y.tanh()

        def beside_a_view(m, x):
            y = m.conv(x)
            view = y.flatten(2)
            y += 1
            return view * 2

        def by_an_older_name(m, x):
            y = m.conv(x)
            y.relu_()
            return y * 2

        def into_zeros(m, x):
            y = torch.zeros(x.shape, device=x.device)
            y[:, :2] = m.conv(x)[:, 2:]
            return m.conv(y)

        def after_a_read(m, x):
            y = x.cumsum(1)
            z = (y + 1).relu()
            y.mul_(2)
            return z * y

        for function in through_a_view, beside_a_view, by_an_older_name, into_zeros, after_a_read:
            with self.subTest(function.__name__):
                self.assertTrue(self.regions_of(self.compare(Block(function), step)))

    def test_inputs_and_buffers_that_the_model_changes(self):
        def function(m, x, y):
            before = x * 2 + m.norm.running_mean.view(4, 1, 1)
            y.add_(1)
            z = m.norm(x) + m.norm.running_mean.view(4, 1, 1)
            m.norm.running_var.copy_(z.mean((0, 2, 3)).abs())
            return before, m.norm(z)

        @torch.no_grad()
        def scenario(model, x, y):
            return model(x, y), model(x, x.view(x.shape))

        inputs = self.randn(2, 3, 4, 6, 6)
        self.assertTrue(self.regions_of(self.compare(Block(function), scenario, *inputs)))
        self.check(Block(lambda m, x: (m.norm(x), m.norm.running_mean.data.mul_(2))[0]))

    def test_outputs_are_aliases_where_they_are_in_eager_mode(self):
        def function(m, x):
            y = m.conv(x).relu()
            return y, y[:, 1], x.transpose(2, 3), x.clone(), y.clone()

        @torch.no_grad()
        def scenario(model, x):
            outputs = model(x)
            for y in outputs:
                y += 1
            return outputs, [y.stride() for y in outputs]

        self.check(Block(function), scenario=scenario)

    def test_the_gradient_of_an_output_holds_its_uses_inside(self):
        def function(m, x):
            features = m.conv(x)
            return features, m.norm(features).tanh()

        def scenario(model, x):
            features, y = model(x)
            return torch.autograd.grad(loss_of(y), features)

        self.check(Block(function), scenario=scenario, regions=2)

    def test_shared_and_computed_parameters(self):
        def shared(m, x):
            y = m.conv(m.conv(x).tanh()) * m.conv.bias.view(4, 1, 1)
            return F.conv2d(y, m.conv.weight.transpose(0, 1)) + m.conv.weight

        self.check(Block(shared), self.randn(4, 4, 5, 5))
        self.check(Block(lambda m, x: m.norm(m.norm(x).exp())), regions=2)
        self.check(Block(lambda m, x: F.conv2d(x, m.conv(x))), regions=2)
        normed = nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 3))
        self.check(Block(lambda m, x: m.conv(x), conv=normed))

    def test_a_batch_norm_that_nothing_reads_still_counts(self):
        self.check(Block(lambda m, x: (m.norm(x).relu(), m.conv(x))[1]))

    def test_any_layout_and_alignment(self):
        wide = self.randn(1 + 3 * 4 * 6 * 12)
        for x in [
            self.randn(3, 6, 6, 4).permute(0, 3, 1, 2),
            wide[1:].view(3, 4, 6, 12)[..., ::2],
            wide[1 : 1 + 3 * 144].view(3, 4, 6, 6),
            self.randn(1, 4, 1, 6).expand(3, 4, 6, 6),
        ]:
            self.check(small_net().to(memory_format=torch.channels_last), x)
        model = small_net().to(self.device)
        model[1].running_mean = self.randn(9)[1:]
        self.check(model)

    # As a module

    def test_training_steps_and_modes(self):
        def scenario(model, x):
            sgd = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
            kept = []
            for i in range(6):
                sgd.zero_grad(set_to_none=i % 2 == 0)
                kept += [step(model.train(), x * i + 1), step(model, x.flip(0))]
                sgd.step()
                with torch.no_grad():
                    kept += [model(x), model.eval()(x)]
            with torch.inference_mode():
                kept.append(model(x + 1))
            return kept, step(model, x)

        self.check(small_net(), scenario=scenario, regions=5)

    def test_inference_mode(self):
        def scenario(model, x):
            with torch.inference_mode():
                x = x + 1
                y = model.eval()(x, x)
            return y, model(x.clone(), x).sum().backward()

        attention = nn.MultiheadAttention(6, 2, batch_first=True)
        model = Block(lambda m, x, y: m.a(x, x, x, need_weights=False)[0].relu_() + y, a=attention)
        programs = self.check(model, self.randn(2, 3, 6), scenario=scenario, regions=2)
        self.assertEqual(self.left_to_pytorch(programs), [])

    def test_running_statistics_that_are_zero(self):
        model = small_net()
        model[1].running_var.zero_()
        self.check(model)

    def test_frozen_and_unused_parameters_get_no_gradient(self):
        def scenario(model, x):
            loss_of(model(x)[0]).backward()

        model = Block(lambda m, x: (m.net(x), m.head(x)), net=small_net(), head=nn.Conv2d(4, 1, 1))
        model.net[0].requires_grad_(False)
        model.net[4].bias.requires_grad_(False)
        self.check(model, scenario=scenario)

    def test_passes_in_any_order(self):
        def scenario(model, x):
            first, dropped, second = model(x), model(x + 1), model(x * 2)
            loss_of(first).backward(retain_graph=True)
            loss_of(second).backward()
            (first**2).sum().backward()
            self.assertRaisesRegex(RuntimeError, "second time", first.sum().backward)
            return first, dropped, second

        self.check(small_net(), scenario=scenario)

    def test_a_weight_that_changes_before_the_backward_pass_is_an_error(self):
        net = small_net().to(self.device)
        y = torch.compile(net, backend="cortado")(self.randn(2, 4, 6, 6))
        nn.init.zeros_(net[-1].weight)
        self.assertRaisesRegex(RuntimeError, "inplace", y.sum().backward)

    def test_second_derivatives(self):
        def penalty(model, x):
            x = x.detach().requires_grad_()
            y = model(x)
            (dx,) = torch.autograd.grad(loss_of(y), x, create_graph=True)
            ((dx**2).sum() + y.sum()).backward()
            return dx, x.grad

        self.check(nn.Sequential(nn.Dropout(0.2), small_net()), scenario=penalty)

    def test_batched_gradients(self):
        def jacobian(model, x):
            return torch.autograd.functional.jacobian(model, x, vectorize=True)

        self.check(small_net().eval(), scenario=jacobian)

    def test_checkpoints_and_hooks_on_saved_tensors(self):
        def checkpointed(model, x):
            return step(
                lambda x: torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False), x
            )

        def offloaded(model, x):
            def shifted(saved):
                return torch.cat([saved.new_zeros(1), saved.flatten()])[1:].view(saved.shape)

            with torch.autograd.graph.saved_tensors_hooks(shifted, lambda saved: saved):
                return step(model, x)

        for scenario in checkpointed, offloaded:
            self.check(nn.Sequential(nn.Dropout(0.2), small_net()), scenario=scenario)

    def test_random_numbers_are_those_of_eager_mode(self):
        def function(m, x):
            y = F.dropout(m.conv(x), 0.4, inplace=True)
            return x + y * y.new_empty(len(x), 1, 1, 1).bernoulli_(0.5).div_(0.5)

        self.check(Block(function), scenario=lambda model, x: [step(model, x) for _ in range(3)])

    def test_attention_with_dropout_draws_in_pytorch(self):
        model = Block(lambda m, x: m.layer(x), layer=nn.TransformerEncoderLayer(8, 2, 16))
        programs = self.check(model, self.randn(5, 2, 8), regions=2)
        self.assertEqual(self.left_to_pytorch(programs), ["scaled_dot_product_attention"])

    def test_changing_sizes_and_numbers(self):
        def scenario(model, x):
            results = []
            for batch, side, model.scale in (3, 6, 1.5), (2, 6, 1.5), (3, 5, 2.5), (2, 6, 3.5):
                results.append(step(model, x[:batch, :, :side].contiguous()))
            return results

        model = Block(lambda m, x: m.net(x).view(x.size(0), -1) * m.scale, net=small_net())
        for dynamic in None, True:
            self.check(model, scenario=scenario, regions=4, dynamic=dynamic)

    def test_past_so_many_sizes_pytorch_takes_over(self):
        def scenario(model, x):
            return [step(model, x[:batch].clone()) for batch in (2, 3, 2, 5)]

        with mock.patch.object(program, "MOST_PROGRAMS", 2):
            x = self.randn(5, 4, 6, 6)
            programs = self.check(small_net(), x, scenario=scenario, regions=2, dynamic=True)
        self.assertIn("2 other sizes", programs[-1].refusal)

    def test_new_addresses_cost_no_planning(self):
        def scenario(model, x):
            results = [step(model, x.clone()) for _ in range(4)]
            for parameter in model.parameters():
                parameter.data = parameter.data * 2
            model.load_state_dict({name: y + 1 for name, y in model.state_dict().items()})
            return results, step(model, x)

        with mock.patch.object(cortado._native, "host", wraps=cortado._native.host) as planning:
            self.check(small_net(), scenario=scenario)
        self.assertEqual(planning.call_count, 1)

    def test_autocast(self):
        for dtype in torch.bfloat16, torch.float16:

            def scenario(model, x, dtype=dtype):
                with torch.autocast(self.device, dtype):
                    y = model(x)
                loss_of(y).backward()
                return y

            with self.subTest(dtype):
                tolerance = 8 * torch.finfo(dtype).eps
                programs = self.check(small_net(), scenario=scenario, tolerance=tolerance)
                self.assertEqual(self.regions_of(programs)[0].piece.precision[-2:], "16")

    def test_what_autocast_leaves_in_fp32_keeps_its_digits(self):
        def function(m, x):
            small = m.conv(x * 0)
            with torch.autocast(x.device.type, enabled=False):
                exact = m.conv(x)
            return small + (1000 + x), small.float() * 1.001, exact

        def scenario(model, x):
            with torch.autocast(self.device, torch.bfloat16):
                return model(x)

        self.compare(Block(function), scenario, tolerance=1e-5)

    def test_a_converted_model(self):
        model = nn.Sequential(small_net()[:3], nn.ConvTranspose2d(8, 2, 3, 2, output_padding=1))
        self.assertEqual(self.left_to_pytorch(self.check(cortado.torch.convert(model))), [])

    def test_distributed_data_parallel(self):
        if self.device != "cpu":
            self.skipTest("gloo runs on the CPU")
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(train_on_a_rank, (folder,), nprocs=2)
            ranks = [torch.load(f"{folder}/{rank}.pt") for rank in range(2)]
        for (eager, _), (ours, regions) in ranks:
            self.assertGreater(regions, 6)
            self.assert_close(ours, eager)
        self.assert_close(ranks[0][1][0]["0.0.weight"], ranks[1][1][0]["0.0.weight"], 0)


class OnGpu(OnCpu):
    device = "cuda"

    def setUp(self):
        if not (torch.cuda.is_available() and cortado.gpu_count() > 0):
            if os.environ.get("CORTADO_REQUIRE_GPU") == "1":
                self.fail("there is no GPU")
            self.skipTest("there is no GPU")
        super().setUp()

    def test_work_follows_the_current_stream(self):
        def scenario(model, x):
            results = []
            torch.cuda.synchronize()
            for stream in 6 * [torch.cuda.Stream(), torch.cuda.Stream()]:
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(10**7)
                    y, (dx,) = step(model.eval().requires_grad_(False), x * len(results))
                    results.append((y.detach().clone(), dx.clone()))
                    del y, dx
            torch.cuda.synchronize()
            return results

        self.check(small_net(), scenario=scenario)

    def test_a_step_inside_the_callers_graph(self):
        def scenario(model, x):
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                step(model, x)
            torch.cuda.synchronize()
            model.zero_grad()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                results = step(model, x)
            for _ in range(4):
                x += 1
                graph.replay()
            return results

        self.check(small_net(), scenario=scenario)

    def test_tf32_follows_pytorchs_settings(self):
        torch.backends.cudnn.allow_tf32 = True
        programs = self.check(small_net(), regions=2, tolerance=2e-2)
        precisions = [region.piece.precision for region in self.regions_of(programs)]
        self.assertEqual(precisions, ["tf32", "fp32"])

    def test_memory_comes_from_pytorch_and_goes_back(self):
        model = torch.compile(small_net().cuda(), backend="cortado")
        x = self.randn(64, 4, 64, 64)
        step(model, x)
        before = torch.cuda.memory_allocated()
        y = model(x)
        self.assertGreater(torch.cuda.memory_allocated() - before, 2 * x.nbytes)
        y.sum().backward()
        self.assertLess(torch.cuda.memory_allocated() - before, x.nbytes / 100)
