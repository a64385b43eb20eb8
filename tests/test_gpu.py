"""What only a GPU can get wrong: starting, failing, bad indices, alignment and waiting.

Tests that take `pretend_gpu` count what happens on the pretend device, or break it. The others run on a real one too.
"""

import json
import runpy
import subprocess
import sys
import threading
import time
from pathlib import Path

import grpc
import numpy as np
import pretend_cuda
import pytest
import torch
import torch.nn.functional as F
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support import exact_differences, relative_error, seeded, served, stock_outputs, write_graph
from teachers import spent
from torch import nn

from zoracle.client import connect, train_teachers
from zoracle.core import devices, runtime
from zoracle.core.front_end import FrontEnd
from zoracle.core.losses import LOSSES, Head
from zoracle.core.noise import Noise
from zoracle.core.offset import Offset
from zoracle.core.probes import InputBasis, InputCoordinates, InputCosines, InputDirections, WeightDirections
from zoracle.core.signs import signs
from zoracle.defense import DeepZeroDS, ZoAeDS, defend
from zoracle.oracle import check, create_data_set, serve
from zoracle.oracle.hardware import Hardware, is_out_of_memory
from zoracle.oracle.loading import padding
from zoracle.oracle.loading.read import read
from zoracle.oracle.loading.session import Session
from zoracle.oracle.queries.chooser import Choice
from zoracle.protos import errors

gpu = pytest.mark.gpu
CUDA = torch.device("cuda", 0)
DEVICES = ["cpu", pytest.param("cuda", marks=gpu)]
ASSERT = "device-side assert triggered"


@gpu
def test_auto_takes_the_gpu_in_both_libraries(net, net_file, batch):
    (report,) = check(net_file, path="general").models
    assert (report.description.device, report.notes) == ("cuda:0", ())
    with served(net_file, share_outputs=True) as model:
        Hardware.choose("cuda", None).compute(Hardware.choose("cuda", None).release_memory)
        torch.testing.assert_close(model.outputs(batch[0]), net(batch[0]).detach(), atol=1e-5, rtol=0)


@pytest.fixture
def untried(pretend_gpu):
    """As in a process that has not tried its GPU yet."""
    devices._try_torch.cache_clear()
    runtime._trial_session.cache_clear()
    return pretend_gpu


@gpu
def test_a_gpu_that_torch_cannot_use_is_left_with_its_cause(untried, net_file):
    untried.failure = "no kernel image is available for execution on the device\nAdvice on debugging"
    cause = "torch cannot use cuda:0: CUDA error: no kernel image is available for execution on the device"
    (report,) = check(net_file).models
    assert report.description.device == "cpu" and report.notes == (f"it runs on the CPU, because {cause}",)
    assert check(net_file, device="cuda").problems == [f"device cuda was asked for, but {cause}"]
    with pytest.warns(UserWarning, match="no kernel image"):
        assert devices.chosen_device("auto").type == "cpu"


@gpu
def test_a_gpu_whose_driver_library_is_not_found_is_reported(untried, net_file, monkeypatch):
    untried.failure = "Found no NVIDIA driver on your system"
    monkeypatch.setattr(pretend_cuda.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(devices, "_DRIVER_FILE", net_file.with_name("absent"))
    assert check(net_file).models[0].notes == ()
    monkeypatch.setattr(devices, "_DRIVER_FILE", net_file)
    assert "no NVIDIA driver" in check(net_file).models[0].notes[0]


@gpu
def test_a_gpu_that_only_the_runtime_cannot_use_still_takes_probes(untried, net, net_file, batch, monkeypatch):
    def run(*_):
        raise RuntimeError("CUDA error cudaErrorNoKernelImageForDevice")

    monkeypatch.setattr(pretend_cuda._Session, "run", run)
    assert "NoKernelImage" in check(net_file, device="cuda").problems[0]
    with serve(net_file, tunable="*", path="difference") as server, connect(server.address) as model:
        (note,) = next(iter(server.models.values())).notes
        assert note.startswith("plain passes run on the CPU") and "NoKernelImage" in note
        assert model.description.device == "cuda:0"
        assert relative_error(model.differences(*batch, seeds=range(3), mu=0.01), along(net, batch, 3, 0.01)) < 5e-3


def along(net, batch, seeds, mu):
    weights = dict(net.named_parameters())
    moves = (
        {n: mu * signs([s], n, w.numel()).view(w.shape).double() for n, w in weights.items()} for s in range(seeds)
    )
    return exact_differences(net, *batch, moves).mean(1)


# Each takes rows of two indices into an axis of 5, and the last also into the 3 columns.
LOOKUPS = {
    "Gather": "e = Gather(table, ids) y = ReduceSum<keepdims = 0>(e, one)",
    "Gather of int32": "i = Cast<to = 6>(ids) t = Transpose(table) e = Gather<axis = -1>(t, i) "
    "s = ReduceSum<keepdims = 0>(e, two) y = Transpose(s)",
    "GatherElements": "e = GatherElements(table, ids) y = Concat<axis = 1>(e, e)",
    "ScatterElements": "f = Cast<to = 1>(ids) z = MatMul(f, wide) y = ScatterElements<axis = 1>(z, ids, f)",
    "GatherND": "g = GatherND(table, ids) e = Unsqueeze(g, one) y = Concat<axis = 1>(e, e)",
}


def lookup_file(name, folder):
    table, wide = seeded(lambda: (torch.randn(5, 3), torch.randn(2, 5)))
    weights = {"table": table, "wide": wide, "one": np.array([1]), "two": np.array([2])}
    text = f"g (int64[N, 2] ids) => (float[N, C] y) {{ {LOOKUPS[name]} }}"
    return write_graph(folder / "lookup.onnx", text, weights)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_index_out_of_range_is_a_clear_error_that_costs_nothing(name, device, tmp_path):
    file = lookup_file(name, tmp_path)
    good = torch.tensor([[4, 2], [-5, -3], [0, 1]])
    with served(file, device=device, path="general", share_outputs=True, output_kind="logits") as model:
        for bad in ([5, 0], [-6, 0], [0, 3 if name == "GatherND" else 1 << 30]):
            with pytest.raises(errors.ModelFailed, match="the range of integer inputs"):
                model.outputs(torch.cat([good, torch.tensor([bad])]))
        assert model.spent == 0
        torch.testing.assert_close(model.outputs(good), torch.from_numpy(stock_outputs(file, good)[0]))


@gpu
def test_the_guard_and_not_the_kernel_finds_a_position_beyond_its_table(tmp_path):
    text = """g (float[N, L] x) => (float[N, L] y) {
        shape = Shape(x) length = Gather(shape, one) places = Range(zero, length, one)
        added = Gather(table, places) y = Add(x, added)
    }"""
    file = write_graph(tmp_path / "m.onnx", text, {"table": torch.arange(4.0), "zero": np.int64(0), "one": np.int64(1)})
    session = Session(read(file)[0], device=CUDA)
    assert session.output({"x": torch.ones(1, 4, device=CUDA)}).tolist() == [[1, 2, 3, 4]]
    with pytest.raises(IndexError, match="an index of the Gather"):
        session.output({"x": torch.ones(1, 5, device=CUDA)})


@gpu
def test_a_front_end_that_computes_indices_runs_where_they_are_checked(tmp_path):
    text = "g (float[N, 2] x) => (float[N, 2] y) { i = Cast<to = 7>(x) y = Gather(table, i) }"
    front = FrontEnd("x", write_graph(tmp_path / "f.onnx", text, {"table": torch.tensor([5.0, 6.0])}).read_bytes())
    with pytest.warns(UserWarning, match="runs on the CPU: it computes indices"):
        assert front(torch.tensor([[1.0, 0.0]]), CUDA).tolist() == [[6, 5]]
    with pytest.raises(errors.BadFile, match="front-end fails"):
        front(torch.tensor([[2.0, 0.0]]), CUDA)


@gpu
def test_a_label_that_an_owners_loss_cannot_take_leaves_the_device_alive(net, net_file, batch):
    weights = torch.linspace(1, 2, 10, dtype=torch.float64, device=CUDA)
    own = {"weighted": lambda outputs, targets: F.cross_entropy(outputs, targets, weights, reduction="none")}
    x, y = batch
    with served(net_file, device="cuda", losses=own) as model:
        with pytest.raises(errors.ModelFailed):
            model.loss(x, y + 10, loss="weighted")
        assert model.spent == 0
        expected = F.cross_entropy(net(x), y, torch.linspace(1, 2, 10), reduction="none")
        torch.testing.assert_close(model.loss(x, y, loss="weighted"), expected.detach())


def statuses(address):
    with grpc.insecure_channel(address) as channel:
        names = "", "zoracle.v1.Oracle"
        asked = (health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=n)) for n in names)
        return {health_pb2.HealthCheckResponse.ServingStatus.Name(reply.status) for reply in asked}


@gpu
def test_after_a_fatal_error_the_oracle_is_unhealthy_and_charges_nothing(pretend_gpu, net_file, batch, monkeypatch):
    monkeypatch.setattr("zoracle.oracle.server.server._WATCH_SECONDS", 0.01)
    with (
        serve(net_file, device="cuda") as server,
        connect(server.address, patience=0) as model,
        served(net_file, device="cpu") as beside,
    ):
        model.loss(*batch)
        assert statuses(server.address) == {"SERVING"}
        pretend_gpu.failure = ASSERT
        with pytest.raises(errors.ModelFailed):
            model.loss(*batch)
        with pytest.raises(errors.Unreachable, match="GPU has failed"):
            model.loss(*batch)
        with pytest.raises(errors.ModelFailed, match=ASSERT):
            server.wait()
        until = time.monotonic() + 30
        while statuses(server.address) != {"NOT_SERVING"}:
            assert time.monotonic() < until
        assert server.spent == len(beside.loss(*batch)) == 12


@gpu
def test_serve_exits_with_an_error_after_an_assert_on_the_device(request, net_file, batch, tmp_path):
    (tmp_path / "fatal.py").write_text(
        "def loss(outputs, targets):\n    return outputs.gather(1, targets[:, None] + 99 * outputs.is_cuda)\n"
    )
    config = tmp_path / "oracle.toml"
    config.write_text(f'[models.m]\nfile = "{net_file}"\npath = "general"\nlosses = {{ fatal = "fatal.py:loss" }}\n')
    start = "import pretend_cuda; pretend_cuda.install(); " * request.config.getoption("--pretend-cuda")
    command = [sys.executable, "-c", start + "from zoracle.cli.main import main; main()", "serve", config, "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*command, "--device", "cuda"], cwd=Path(__file__).parent, text=True, **pipes) as process:
        try:
            address = json.loads(process.stdout.readline())["address"]
            with connect(address) as model, pytest.raises(errors.ModelFailed):
                model.loss(*batch, loss="fatal")
            _, log = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode != 0 and "cuda:0 has failed" in log


@gpu
def test_only_the_trunk_uses_the_gpu_and_its_failure_spends_no_privacy(pretend_gpu, tmp_path):
    y = torch.arange(90) % 3
    x = seeded(lambda: torch.randn(90, 4)) + 6 * F.one_hot(y, 4)
    data_set = create_data_set("d", tmp_path / "ledger", epsilon=1e4)
    given = {"data_set": data_set, "subjects": "each-row", "classes": 3, "teachers": 5, "trunk": nn.Tanh()}
    made = train_teachers((x[:30], y[:30]), (x[30:], y[30:]), tmp_path / "t", **given)
    runtime._trial_session(CUDA)
    pretend_gpu.clear()
    with served(made.config, device="cpu") as model:
        expected = model.teachers.query(x[:9], mu=20)
    with served(made.config, device="cuda") as model:
        found = model.teachers.query(x[:9], mu=20)
        torch.testing.assert_close(found.values, expected.values, atol=10 * found.sd, rtol=0)
        assert pretend_gpu.sessions == 1
        assert {thread.partition("_")[0] for thread, _ in pretend_gpu.runs} == {"zoracle-compute"}
        before = spent(data_set)
        pretend_gpu.failure = ASSERT
        with pytest.raises(errors.ModelFailed):
            model.teachers.query(x[:9], mu=20)
    assert spent(data_set) == before > 0


@gpu
def test_slices_of_a_stack_are_aligned_for_the_runtime(net, net_file, batch):
    """The pretend device fails any test that binds a misaligned tensor; cuDNN would end a real one."""
    with served(net_file, tunable="*", device="cuda", path="general") as model:
        assert relative_error(model.differences(*batch, seeds=range(8), mu=0.05), along(net, batch, 8, 0.05)) < 1e-3


@gpu
def test_runs_are_not_waited_for_and_the_same_token_ids_are_checked_once(pretend_gpu, net_file, batch, tmp_path):
    plain = Session(read(net_file)[0], device=CUDA)
    lookup = Session(read(lookup_file("Gather", tmp_path))[0], device=CUDA)
    x, ids = batch[0].cuda(), torch.tensor([[0, 4]]).cuda()
    pretend_gpu.clear()
    for _ in range(5):
        plain.output({plain.inputs[0]: x})
        lookup.output({"ids": ids})
    assert pretend_gpu.waits.total() == 1
    assert [shrank for _, shrank in pretend_gpu.runs] == [False] * 10
    with pytest.raises(IndexError):
        lookup.output({"ids": ids + 1})


@gpu
def test_probes_offsets_noise_and_losses_never_wait_and_give_what_the_cpu_gives(pretend_gpu, model, batch):
    about = model.description
    steps = WeightDirections([1, 2, 3], about.scales, rank=2)
    offset = Offset({"0.bias": torch.ones(4)}, steps, [0.1, 0.2, 0.3])
    probes = [InputCoordinates("x", torch.arange(3)), InputDirections("x", [1, 2]), InputCosines("x", (1, 2, 2))]
    probes.append(InputBasis("x", batch[0][:2]))
    head = Head("probabilities", "probabilities", (64,), subset=tuple(range(1, 11)))

    def work(x, y):
        found = [one.vectors(slice(None), x) for one in probes]
        found.append(steps.vectors(slice(2), "6.weight", (10, 24), x.device))
        found += offset.expanded(about, device=x.device).values()
        found.append(Noise.of("x", 0.5, range(12), 3).added(x))
        return found + [LOSSES[name](head, x.flatten(1), y) for name in ("cross_entropy", "margin", "error_rate")]

    there = [x.cuda() for x in batch]
    pretend_gpu.clear()
    found = work(*there)
    assert pretend_gpu.waits == {} and all(x.is_cuda for x in found)
    torch.testing.assert_close([x.cpu() for x in found], work(*batch))


@gpu
@pytest.mark.parametrize("path", ["general", "difference"])
@pytest.mark.parametrize("probed", ["coordinates", "seeds"])
def test_a_stack_waits_at_most_twice(path, probed, pretend_gpu, net_file, batch, monkeypatch):
    def waits(model, times):
        asked = {name: [0] * times for name in model.description.tunable} if probed == "coordinates" else range(times)
        pretend_gpu.clear()
        stacks.clear()
        model.differences(*batch, central=True, **{probed: asked})
        return pretend_gpu.waits.total(), len(stacks)

    stacks, real = [], Choice.differences
    monkeypatch.setattr(Choice, "differences", lambda *given: stacks.append(None) or real(*given))
    monkeypatch.setattr(Hardware, "stack", lambda *_, **__: 16)
    with served(net_file, tunable="*", device="cuda", path=path) as model:
        # The first query has the audits, which may wait a few times more.
        first, (few, few_stacks), (many, many_stacks) = (waits(model, times) for times in (200, 16, 48))
    assert 0 < many - few <= 2 * (many_stacks - few_stacks)
    assert few <= 2 * few_stacks + 2 and first[0] <= 2 * first[1] + 16


@gpu
def test_batches_of_changing_size_are_planned_for_once_until_padding_costs_more(
    pretend_gpu, net, net_file, monkeypatch
):
    x = seeded(lambda: torch.rand(40, 1, 8, 8))
    with served(net_file, device="cuda", share_outputs=True, path="general") as model:

        def plans(*sizes):
            pretend_gpu.clear()
            for rows in sizes:
                torch.testing.assert_close(model.outputs(x[:rows]), net(x[:rows]).detach())
            return pretend_gpu.plans

        assert plans(30, 7, 1, 30, 12, 29) == 1
        assert plans(40, 2) == 1
        monkeypatch.setattr(padding, "_VALUES_A_PLAN", 100 * x[0].numel())
        assert (plans(2), plans(2), plans(2, 2, 2)) == (0, 1, 0)
    with served(net_file, device="cuda", share_outputs=True, path="general", deterministic=True) as model:
        assert plans(30, 7, 1) == 3


@gpu
def test_coordinates_on_the_general_path_are_right_and_need_no_plans_the_second_time(net, net_file, batch):
    weights = dict(net.named_parameters())
    chosen = {name: torch.arange(2 + place % 3) for place, name in enumerate(weights)}
    moves = [
        {name: 0.05 * F.one_hot(index, weights[name].numel()).view(weights[name].shape).double()}
        for name, indices in chosen.items()
        for index in indices
    ]
    expected = exact_differences(net, *batch, moves).mean(1)
    with served(net_file, tunable="*", device="cuda", path="general") as model:
        for _ in range(2):
            pretend_cuda.device.clear()
            found = model.differences(*batch, coordinates=chosen, mu=0.05)
            assert relative_error(torch.cat([*found.values()]), expected) < 1e-3
    assert pretend_cuda.device.plans == 0


def test_a_batch_is_not_padded_to_a_size_that_has_just_failed():
    sizes = []

    def run(inputs):
        sizes.append(len(inputs["x"]))
        if len(sizes) == 2:
            raise MemoryError
        return inputs

    padded = padding.Padding(["x"])
    padded.run(run, {"x": torch.ones(8, 2)})
    with pytest.raises(MemoryError):
        padded.run(run, {"x": torch.ones(6, 2)})
    padded.run(run, {"x": torch.ones(3, 2)})
    padded.run(run, {"x": torch.ones(2, 5)})
    assert sizes == [8, 8, 3, 2]


def tf32():
    return {torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision} - {"ieee", "none"}


def test_tf32_stays_off_until_the_last_thread_is_done_and_then_comes_back():
    entered, leave = threading.Event(), threading.Event()

    def other():
        with devices.without_tf32(CUDA):
            entered.set()
            leave.wait(30)

    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        (thread := threading.Thread(target=other)).start()
        entered.wait(30)
        with devices.without_tf32(CUDA):
            leave.set()
            thread.join()
            assert not tf32()
        assert torch.backends.cudnn.conv.fp32_precision == torch.backends.cuda.matmul.fp32_precision == "tf32"
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@gpu
@pytest.mark.parametrize("method", [ZoAeDS(code=4), DeepZeroDS(probes=8)], ids=["zo-ae-ds", "deepzero-ds"])
def test_a_defense_takes_its_local_differences_without_tf32(method, net_file, monkeypatch):
    seen = []
    recipe = type(method).recipe

    def watched(self, ground):
        made = recipe(self, ground)
        measure = made.measure

        def record(*_):
            if not torch.is_grad_enabled():
                seen.append(tf32())

        def measured(*given):
            with nn.modules.module.register_module_forward_hook(record):
                return measure(*given)

        made.measure = measured
        return made

    monkeypatch.setattr(type(method), "recipe", watched)
    x = seeded(lambda: torch.rand(40, 1, 8, 8))
    with served(net_file, device="cpu", path="general") as model:
        defend(model, x, sigma=0.25, budget=4000, method=method, free_steps=1, held_out=8, denoiser="dense")
    assert seen and not any(seen) and tf32()


@pytest.mark.parametrize(
    "words",
    [
        "CUDA error: out of memory",
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes",
        "BFCArena::AllocateRawInternal Failed to allocate memory for requested buffer of size 9",
        "Available memory of 0 is smaller than requested bytes of 9",
        "CUBLAS failure 3: the resource allocation failed",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "std::bad_alloc",
    ],
)
def test_out_of_memory_is_known_in_every_wording(words):
    assert is_out_of_memory(RuntimeError(words)) and is_out_of_memory(MemoryError())
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access was encountered"))


def test_make_gpu_keeps_what_a_stopped_step_wrote_and_goes_on(tmp_path):
    script = runpy.run_path(Path(__file__).parents[1] / ".ci" / "gpu.py")
    step = script["Step"]
    steps = [
        step("Endless", "python -c 'import signal; print(6 * 7); signal.pause()'", 0.02),
        step("Broken", "python -c 'raise SystemExit(3)'", 0.49),
        step("Sound", "python -c 'print(7 * 8)'", 0.49),
    ]
    with (tmp_path / "report.md").open("w") as report:
        assert not script["run"](steps, 100, report)
    text = (tmp_path / "report.md").read_text()
    places = [text.index(part) for part in ("42", "Endless: ran out", "failed with status 3", "56", "Sound: passed")]
    assert places == sorted(places)
