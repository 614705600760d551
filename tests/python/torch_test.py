"""cortado.torch and the primitives against PyTorch, on the CPU and on a GPU if there is one."""

import copy
import os
import pickle
import unittest
import weakref
from unittest import mock

import cortado

try:
    import cortado.torch
    import torch
    from cortado._torch_passes import Passes
    from torch import nn
except ImportError:
    raise unittest.SkipTest("PyTorch is not installed") from None


def error_of(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


def results(model, x):
    """The output, and the gradients of the input and the parameters."""
    x = x.clone().requires_grad_()
    y = model(x)
    dy = torch.linspace(-1, 2, y.numel(), device=x.device).bfloat16().view(y.shape).to(y.dtype)
    return [y, *torch.autograd.grad(y, [x, *model.parameters()], dy)]


def small_net():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.Tanh(), nn.Conv2d(16, 8, 3, 2)
    )


class OnCpu(unittest.TestCase):
    device = "cpu"
    attention_sizes = [(2, 4, 2, 70, 90, 32)]

    def setUp(self):
        torch.manual_seed(1)
        torch.backends.cudnn.allow_tf32 = False

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(*shape, device=self.device, dtype=dtype)

    def test_each_kind_of_convolution_matches_double_precision(self):
        for module, shape in [
            (nn.Conv1d(4, 6, 4, padding="same", dilation=3), (2, 4, 11)),
            (nn.Conv2d(8, 16, 3, 2, 1, bias=False), (2, 8, 9, 10)),
            (nn.Conv2d(8, 8, (3, 1), padding=(2, 0), groups=8), (2, 8, 6, 5)),
            (nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), (3, 6, 5)),
            (nn.Conv2d(1, 1, 1), (1, 1, 1, 1)),
            (nn.Conv3d(2, 4, 2, (1, 2, 1), (0, 1, 1), groups=2), (2, 2, 4, 5, 3)),
            (nn.ConvTranspose1d(4, 2, 3, 2, dilation=2), (2, 4, 5)),
            (nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), (2, 4, 3, 4)),
        ]:
            with self.subTest(str(module)):
                module, x = module.to(self.device), self.randn(*shape)
                exact = results(copy.deepcopy(module).double(), x.double())
                with mock.patch.object(
                    Passes, "run", autospec=True, side_effect=Passes.run
                ) as calls:
                    ours = results(cortado.torch.convert(module), x)
                self.assertEqual(calls.call_count, 3)
                self.assertTrue(ours[0].is_contiguous())
                for got, want in zip(ours, exact, strict=True):
                    self.assertEqual(got.shape, want.shape)
                    self.assertLess(error_of(got, want), 1e-5)

    def test_output_padding_beyond_the_stride_is_left_to_pytorch(self):
        module = nn.ConvTranspose1d(2, 2, 3, dilation=2, output_padding=1).to(self.device)
        x = self.randn(1, 2, 5)
        expected = module(x)
        torch.testing.assert_close(cortado.torch.convert(module)(x), expected)

    def test_autocast_and_channels_last(self):
        module = nn.Conv2d(16, 32, 3).to(self.device, memory_format=torch.channels_last)
        x = self.randn(4, 16, 9, 9)
        exact = results(copy.deepcopy(module).double(), x.double())
        with torch.autocast(self.device, torch.bfloat16):
            ours = results(cortado.torch.convert(module), x)
        self.assertEqual([each.dtype for each in ours], [torch.bfloat16] + 3 * [torch.float32])
        self.assertTrue(ours[0].is_contiguous(memory_format=torch.channels_last))
        for got, want in zip(ours, exact, strict=True):
            self.assertLess(error_of(got, want), 5e-3)

    def test_a_kept_plan_serves_only_what_it_was_made_for(self):
        plain = nn.Conv2d(8, 8, 3).to(self.device, memory_format=torch.channels_last)
        module = cortado.torch.convert(copy.deepcopy(plain))
        for batch, offset, dtype, biased in [
            (2, 0, torch.float32, True),
            (2, 1, torch.float32, True),
            (3, 0, torch.float32, True),
            (2, 0, torch.float32, True),
            (2, 0, torch.float16, True),
            (2, 3, torch.float16, True),
            (2, 0, torch.float16, False),
        ]:
            if not biased:
                plain.bias = module.bias = None
            values = self.randn(offset + batch * 6 * 5 * 8, dtype=dtype)
            x = values[offset:].view(batch, 6, 5, 8).movedim(-1, 1)
            want = copy.deepcopy(plain).to(dtype).double()(x.double())
            got = module.to(dtype)(x)
            self.assertLess(error_of(got, want), max(torch.finfo(dtype).eps, 1e-5))
        self.assertEqual(module(x[:0]).shape, (0, 8, 4, 3))

    def test_the_state_dict_is_unchanged_and_copies_stand_alone(self):
        net, x = small_net().to(self.device).eval(), self.randn(2, 3, 8, 8)
        before = copy.deepcopy(net.state_dict())
        y = cortado.torch.convert(net)(x)
        torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0, check_stride=True)
        twins = [copy.deepcopy(net), pickle.loads(pickle.dumps(net))]
        nn.init.zeros_(net[0].weight)
        for twin in twins:
            torch.testing.assert_close(twin(x), y)

    def test_a_replica_uses_its_own_weight(self):
        for module in nn.Conv2d(2, 2, 3, bias=False), nn.ConvTranspose2d(2, 2, 3, bias=False):
            x = self.randn(1, 2, 5, 5)
            expected = 2 * module.to(self.device)(x)
            module = pickle.loads(pickle.dumps(cortado.torch.convert(module)))
            # What nn.DataParallel does for each GPU.
            replica = module._replicate_for_data_parallel()
            replica.weight, replica.bias = 2 * module.weight, None
            torch.testing.assert_close(replica(x), expected)
            replica = weakref.ref(replica)
            self.assertIsNone(replica())

    def test_the_operator_passes_opcheck(self):
        for weight, bias, geometry in [
            ((6, 2, 3, 2), self.randn(6), ((2, 1), (1, 2), (1, 0), (0, 2), 2, ())),
            ((4, 3, 3, 3), None, ((2, 2), (1, 1), (1, 1), (1, 1), 1, (1, 0))),
        ]:
            tensors = self.randn(2, 4, 5, 6), self.randn(*weight), bias
            tensors = [x if x is None else x.requires_grad_() for x in tensors]
            torch.library.opcheck(torch.ops.cortado.convolution.default, (*tensors, *geometry))

    def test_a_converted_model_is_traced_whole(self):
        net = nn.Sequential(small_net(), nn.ConvTranspose2d(8, 2, 2, 2)).to(self.device)
        x, graphs = self.randn(2, 3, 8, 8), []
        exact = results(copy.deepcopy(net).double(), x.double())

        def backend(graph, inputs):
            graphs.append(graph.code)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        compiled = torch.compile(cortado.torch.convert(net), backend=backend, fullgraph=True)
        for got, want in zip(results(compiled, x), exact, strict=True):
            torch.testing.assert_close(got.double(), want, rtol=1e-4, atol=1e-4)
        self.assertEqual([code.count("ops.cortado.convolution") for code in graphs], [3])
        self.assertEqual(compiled(self.randn(3, 3, 10, 12)).shape, (3, 2, 8, 10))

    def test_bad_inputs_raise(self):
        module = cortado.torch.convert(nn.Conv2d(3, 4, 3).to(self.device))
        for x in self.randn(1, 4, 5, 5), self.randn(1, 3, 2, 2), self.randn(5, 5), self.randn(1)[0]:
            self.assertRaises(RuntimeError, module, x)
        self.assertRaisesRegex(RuntimeError, "weight", module, self.randn(1, 3, 5, 5).half())

    def test_attention_matches_pytorch(self):
        for sizes in self.attention_sizes:
            for dtype in torch.float32, torch.bfloat16, torch.float16:
                for masks in "", "causal", "causal lengths", "lengths additive":
                    with self.subTest(sizes=sizes, dtype=dtype, masks=masks):
                        self.check_attention(*sizes, dtype, masks)

    def check_attention(self, batch, heads, key_heads, queries, keys, size, dtype, masks):
        q, dy = self.randn(2, batch, queries, heads, size, dtype=dtype).transpose(2, 3)
        k, v = self.randn(2, batch, key_heads, keys, size, dtype=dtype)
        whole = torch.zeros(batch, 1, queries, keys, device=self.device, dtype=torch.float64)
        settings = {}
        if "additive" in masks:
            mask = self.randn(batch, 1, queries, keys, dtype=dtype)
            mask[:, :, 3] = -torch.inf
            settings["mask"] = mask
            whole += mask
        if "causal" in masks:
            settings["causal"] = "top_left"
            whole += torch.full_like(whole, -torch.inf).triu(1)
        if "lengths" in masks:
            for axis, name in (2, "query_lengths"), (3, "key_lengths"):
                most = whole.shape[axis]
                settings[name] = torch.randint(most // 3, most, (batch,)).int().to(self.device)
                for sample, length in zip(whole, settings[name].tolist(), strict=True):
                    sample.narrow(axis - 1, length, most - length).fill_(-torch.inf)

        doubles = [each.double().requires_grad_() for each in (q, k, v)]
        exact = nn.functional.scaled_dot_product_attention(*doubles, whole, enable_gqa=True)
        exact = [exact, *torch.autograd.grad(exact, doubles, dy.double())]

        ours = [torch.full_like(each, torch.nan) for each in (q, q, k, v)]
        log_sums = self.randn(batch, heads, queries)
        shared = {"q": q, "k": k, "v": v, "y": ours[0], "log_sums": log_sums, **settings}
        cortado.run("attention_fwd", **shared)
        cortado.run("attention_bwd", dy=dy, dq=ours[1], dk=ours[2], dv=ours[3], **shared)
        for name, got, want in zip(("y", "dq", "dk", "dv"), ours, exact, strict=True):
            self.assertLess(error_of(got, want), max(torch.finfo(dtype).eps, 1e-5), name)


class OnGpu(OnCpu):
    device = "cuda"
    attention_sizes = [(2, 4, 2, 70, 90, 32), (24, 6, 6, 197, 197, 64), (3, 8, 4, 1500, 1100, 128)]

    def setUp(self):
        if not (torch.cuda.is_available() and cortado.gpu_count() > 0):
            if os.environ.get("CORTADO_REQUIRE_GPU") == "1":
                self.fail("there is no GPU")
            self.skipTest("there is no GPU")
        super().setUp()

    def test_work_follows_the_current_stream(self):
        module = cortado.torch.convert(nn.Conv2d(8, 8, 1, bias=False).cuda())
        x = self.randn(2, 8, 4, 4)
        expected = 2 * module(x)
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            module(x)  # so that the call below has nothing to set up
            torch.cuda._sleep(10**8)
            y = module(x.mul_(2))
        torch.cuda.synchronize()
        torch.testing.assert_close(y, expected)

    def test_data_parallel(self):
        module, x = nn.ConvTranspose2d(4, 4, 3, 2).cuda(), self.randn(4, 4, 5, 5)
        exact = results(copy.deepcopy(module).double(), x.double())
        gpus = [0, torch.cuda.device_count() - 1]
        ours = results(nn.DataParallel(cortado.torch.convert(module), gpus), x)
        for got, want in zip(ours, exact, strict=True):
            self.assertLess(error_of(got, want), 1e-5)

    def test_run_waits_for_the_stream_that_makes_its_input(self):
        x = torch.zeros(1024, device="cuda", requires_grad=True)
        y, ours = torch.empty(1024, device="cuda"), torch.cuda.Stream()
        fields = {"f": "in0", "in0": x, "y": y, "stream": ours.cuda_stream}
        cortado.run("pointwise", **fields)  # so that the call below has nothing to set up
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
            torch.cuda._sleep(10**8)
            x.add_(1)
            cortado.run("pointwise", **fields)
        torch.cuda.synchronize()
        self.assertEqual(y.sum().item(), 1024)

    def test_run_aligns_the_workspace_that_it_is_given(self):
        def allocate(size):
            return torch.empty(size + 16, dtype=torch.uint8, device="cuda")[16:]

        x, y = torch.ones(1 << 20, device="cuda"), self.randn(1)
        cortado.run("reduce", f="in0", in0=x, y=y, engine="generated:split", allocate=allocate)
        self.assertEqual(y.item(), 1 << 20)

    def test_captured_graphs_share_nothing_and_outlive_the_cache_of_plans(self):
        inputs = [torch.full((1 << 20,), value, device="cuda") for value in (1.0, 2.0)]
        sums, graphs = self.randn(2, 32, 4), [torch.cuda.CUDAGraph() for _ in inputs]
        cortado.run("reduce", f="in0", in0=inputs[0], y=sums[0, 0, :1])
        for x, rows, graph in zip(inputs, sums, graphs, strict=True):
            with torch.cuda.graph(graph):
                stream = torch.cuda.current_stream().cuda_stream
                for row in rows:
                    cortado.run("reduce", f="in0", in0=x, y=row[:1], stream=stream)
        host = torch.zeros(5000)
        for n in range(1, 5001):
            cortado.run("pointwise", f="in0", in0=host[:n], y=host[:n])
        streams = [torch.cuda.Stream() for _ in graphs]
        torch.cuda.synchronize()
        for graph, stream in 10 * list(zip(graphs, streams, strict=True)):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        self.assertEqual(sums[:, :, 0].tolist(), [[1 << 20] * 32, [2 << 20] * 32])

    def test_a_captured_step_replays_on_new_inputs(self):
        net, x = cortado.torch.convert(small_net().cuda()), self.randn(8, 3, 16, 16)

        def step():
            with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
                return [each.detach() for each in results(net, x)]

        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda.synchronize()
            step()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = step()
        x.normal_()
        graph.replay()
        torch.testing.assert_close(replayed, step(), rtol=1e-2, atol=1e-2)
