"""Real loaders: each step gets its batch after any resume, and little is read again."""

import os
import random
import signal
import subprocess
import sys
import time

import grain
import numpy as np
import pytest

import jaxutils as ju

pytestmark = [pytest.mark.filterwarnings("error::UserWarning"), pytest.mark.usefixtures("unsynced")]
ONE_THREAD = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)


FIRST = ju.TrainState(0, None, None, None)


def recording(state, batch):
    return state._replace(step=state.step + 1), {"batch": float(np.ravel(batch) @ 100.0 ** np.arange(np.size(batch)))}


def trained_on(batches, steps, run_dir=None, **options):
    return [
        row["batch"] for row in ju.fit(recording, FIRST, batches, steps, run_dir=run_dir, log_every=1, **options)[1]
    ]


def pipeline(reads):
    def augment(x, rng):
        reads.append(x)
        return x + rng.integers(50)

    return grain.MapDataset.range(10).seed(0).shuffle().repeat().random_map(augment)


class Stateful:
    "As torchdata's loader: the state is the loader's, and holds for the next iteration alone."

    def __init__(self, reads):
        self.reads, self.at, self.start = reads, 0, 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        while self.at < 7:
            self.at += 1
            self.reads.append(self.at)
            yield self.at

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.start = state["at"]


class Plain:
    def __init__(self, reads, order=np.arange):
        self.reads, self.order = reads, order

    def __len__(self):
        return 3

    def __iter__(self):
        return (self.reads.append(x) or x for x in self.order(3))


class Sampled(Plain):
    def __init__(self, reads):
        super().__init__(reads, lambda n: np.arange(n) + 3 * self.epoch + self.rng.random())
        self.rng = np.random.default_rng(0)  # with which it augments
        self.sampler = type("Sampler", (), {"set_epoch": lambda _, epoch: setattr(self, "epoch", epoch)})()


LOADERS = {
    "map dataset": (lambda reads: pipeline(reads).batch(2), 10),
    "iter dataset": (lambda reads: pipeline(reads).to_iter_dataset(ONE_THREAD).batch(2), 10),
    "filtered": (lambda reads: pipeline(reads).filter(lambda x: x % 2).to_iter_dataset(ONE_THREAD), 20),
    "filtered map dataset": (lambda reads: pipeline([]).filter(lambda x: x % 2), 0),
    "epochs of a map dataset": (lambda reads: ju.repeat_epochs(pipeline(reads)[:4]), 8),
    "epochs of an iter dataset": (lambda reads: ju.repeat_epochs(pipeline(reads)[:4].to_iter_dataset(ONE_THREAD)), 5),
    "epochs with a state_dict": (lambda reads: ju.repeat_epochs(Stateful(reads)), 5),
    "epochs that are alike": (lambda reads: ju.repeat_epochs(Plain(reads)), 8),
    "epochs of a sampler": (lambda reads: ju.repeat_epochs(Sampled(reads)), 33),
    "a map that gives None": (lambda reads: pipeline(reads).map(lambda x: x if x % 2 else None), 20),
    "epochs of such a map": (lambda reads: ju.repeat_epochs(pipeline(reads)[:9].map(lambda x: x % 2 or None)), 25),
    "epochs that reshuffle": (lambda reads: ju.repeat_epochs(Plain(reads, np.random.default_rng(0).permutation)), 33),
}


@pytest.mark.parametrize("name", LOADERS)
def test_a_resume_gets_the_same_batches_and_reads_few(tmp_path, name):
    make, most = LOADERS[name]
    for steps in (2, 21, 28, 33):  # 21 and 28 end an epoch of most of them
        found = trained_on(make(reads := []), steps, tmp_path, keep=1)
    assert len(reads) <= most and found == trained_on(make([]), 33)
    assert len(list(tmp_path.glob("loader/*"))) <= 2


class Augmenting:
    "As a `DataLoader` with no workers: its data set has an epoch, and draws from the global generators."

    def __init__(self):
        self.dataset = type("Dataset", (), {"set_epoch": lambda _, epoch: setattr(self, "epoch", epoch), "epoch": 0})()

    def __iter__(self):
        return (100 * self.epoch + np.random.rand() + random.random() for _ in range(3))


def test_a_loader_that_augments_resumes_although_on_log_draws_too(tmp_path):
    def train(steps, folder, seed):
        np.random.seed(seed), random.seed(seed)
        return trained_on(ju.repeat_epochs(Augmenting()), steps, folder, on_log=lambda state: {"x": np.random.rand()})

    for seed, steps in enumerate((2, 6, 7, 11)):
        found = train(steps, tmp_path, seed)
    assert found == train(11, None, 0) and found[-1] > 300


def test_a_loader_that_refuses_its_state_is_not_read_from_another_place(tmp_path):
    trained_on(Stateful([]), 3, tmp_path)
    (other := Stateful([])).load_state_dict = lambda state: state["other"]
    with pytest.raises(ValueError, match="refused the state"):
        trained_on(other, 5, tmp_path)


def test_a_damaged_loader_state_is_named_and_an_earlier_one_serves(tmp_path):
    make, _ = LOADERS["iter dataset"]
    trained_on(make([]), 20, tmp_path, checkpoint_every=15)
    max(tmp_path.glob("loader/*/*")).write_bytes(b"")
    with pytest.warns(UserWarning, match="loader"):
        assert trained_on(make(reads := []), 22, tmp_path) == trained_on(make([]), 22)
    assert len(reads) == 14


@pytest.mark.parametrize("loader", [[], iter([1]), (x for x in [1]), Plain([], lambda n: [])])
def test_an_empty_or_one_shot_loader_is_refused(loader):
    with pytest.raises(ValueError, match="at least one batch|only once"):
        trained_on(ju.repeat_epochs(loader), 3)


def test_epochs_of_tensors_whose_dtype_is_not_numpys():
    class Tensor:
        dtype = object()

        def _numpy(self):
            return np.arange(2)

    assert trained_on(ju.repeat_epochs({Tensor()}), 3) == [100, 100, 100]


def check_passes(loader):
    assert ju.evaluate(lambda p, x, key: x, None, loader) == {"loss": 4.5}
    assert ju.predict(lambda p, x, key: 2 * x, None, loader).tolist() == list(range(0, 20, 2))


def test_evaluate_and_predict_take_grain():
    check_passes(batches := grain.MapDataset.range(10).batch(4))
    check_passes(batches.to_iter_dataset(ONE_THREAD))


def test_evaluate_and_predict_take_a_source_of_examples():
    class Source:
        def __len__(self):
            return 10

        def __getitem__(self, i):
            return range(10)[i]

    check_passes(Source())
    assert ju.predict(lambda p, x, key: x, None, Source(), 4).tolist() == list(range(10))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("distributed", [False, True])
def test_a_pytorch_loader_with_workers(tmp_path, distributed):
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    def make(data=torch.arange(10)):  # noqa: B008
        order = {"sampler": DistributedSampler(data, 1, 0)} if distributed else {"shuffle": True}
        return ju.repeat_epochs(DataLoader(data, 4, num_workers=2, generator=torch.Generator().manual_seed(0), **order))

    trained_on(make(), 10, tmp_path)
    assert trained_on(make(), 14, tmp_path) == (expected := trained_on(make(), 14)) and expected[:3] != expected[3:6]
    check_passes(DataLoader(torch.arange(10), 4, num_workers=2))
    check_passes(torch.utils.data.Subset(torch.arange(20), range(10)))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}])
@pytest.mark.parametrize("order", ["distributed", "shuffled", "one epoch"])
def test_a_pytorch_loader_that_augments(tmp_path, workers, order):
    import torch
    from torch.utils.data import DataLoader, DistributedSampler

    class Noisy(list):
        def __getitem__(self, i):
            return i + torch.rand(()).item() + np.random.rand() + random.random()

    def train(steps, folder, seed):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)
        data = Noisy(range(30 if order == "one epoch" else 6))
        sampling = {"sampler": DistributedSampler(data, 1, 0)} if order == "distributed" else {"shuffle": True}
        loader = DataLoader(data, 2, **sampling, **workers)
        batches = loader if order == "one epoch" else ju.repeat_epochs(loader)
        return trained_on(batches, steps, folder, on_log=lambda state: {"x": torch.rand(()).item()})

    for seed, steps in enumerate((3, 7, 11)):
        found = train(steps, tmp_path, seed)
    assert found == train(11, None, 0)


@pytest.mark.slow
def test_tf_data(tmp_path):
    import tensorflow as tf

    def make():
        return ju.repeat_epochs(tf.data.Dataset.range(10).shuffle(10, seed=0).batch(4))

    trained_on(make(), 10, tmp_path)
    assert trained_on(make(), 14, tmp_path) == (expected := trained_on(make(), 14)) and expected[:3] != expected[3:6]
    check_passes(tf.data.Dataset.range(10).batch(4))
    assert ju.shard_batches(tf.range(4), 2).tolist() == [[0, 1], [2, 3]]


@pytest.mark.slow
def test_sigterm_to_a_job_and_its_pytorch_workers(tmp_path):
    program = """
import sys, torch, jaxutils as ju
from line_fitting import DATA, STEP, first_state
rows = [{name: x[i % 50] for name, x in DATA.items()} for i in range(8000)]
loader = ju.repeat_epochs(torch.utils.data.DataLoader(rows, 8, num_workers=2))
ju.fit(STEP, first_state(), loader, 10**9, run_dir=sys.argv[1], on_log=lambda state: print(flush=True))
"""
    command = [sys.executable, "-c", program, tmp_path]
    for pause in (0, 0.03, 0.1):
        before = ju.Checkpoints(tmp_path / "checkpoints").steps()
        with subprocess.Popen(
            command, cwd=os.path.dirname(__file__), stdout=subprocess.PIPE, start_new_session=True
        ) as job:
            job.stdout.readline()
            time.sleep(pause)
            # From a third process, as a scheduler's is: a worker leaves quietly only at its parent's signal.
            os.killpg(job.pid, signal.SIGTERM)
            assert job.wait(timeout=120) == 143
        assert ju.Checkpoints(tmp_path / "checkpoints").steps()[-1] > max(before, default=0)
