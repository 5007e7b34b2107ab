"""PyTorch's files, from small ones that it wrote; and, slowly, against PyTorch itself."""

import gzip
import io
import json
import pickle
import sys
import tracemalloc
import warnings
import zipfile
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxutils as ju

FILES = Path(__file__).parent / "data/pytorch"
GRID = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
LINEAR = {"weight": np.arange(6, dtype=np.float32).reshape(2, 3), "bias": np.float32([0.5, -0.5])}
FORMATS = pytest.mark.parametrize("form", ["zip", "legacy"])


@pytest.fixture
def no_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


def same(found, expected):
    chex.assert_trees_all_equal(dict(found), expected, strict=True)


def rezipped(change, compression=zipfile.ZIP_STORED):
    "The layer's zip, with `change(name, data)` for each member, or without it if that is `None`."
    with (
        zipfile.ZipFile(FILES / "linear.zip.pt") as old,
        zipfile.ZipFile(file := io.BytesIO(), "w", compression) as new,
    ):
        for name in old.namelist():
            if (data := change(name.partition("/")[2], old.read(name))) is not None:
                new.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize("name", ["linear.zip.pt", "linear.legacy.pt", "linear.tar.pt", "linear.pkl"])
def test_every_format_also_gzipped(no_torch, tmp_path, name):
    (tmp_path / "packed").write_bytes(gzip.compress((FILES / name).read_bytes()))
    for path in (FILES / name, tmp_path / "packed"):
        same(ju.load_weights(path), LINEAR)


@FORMATS
def test_views_and_dtypes(no_torch, tmp_path, form):
    ju.save_pytree(found := ju.load_weights(FILES / f"views.{form}.pt"), tmp_path)
    expected = {"grid": GRID, "permuted": GRID.transpose(2, 0, 1), "sliced": GRID[1, ::2, 1:], "empty": GRID[:, 3:]}
    expected |= {"expanded": np.tile(GRID[0, 0], (3, 1)), "scalar": GRID[1, 2, 3, ...], "parameter": GRID[1]}
    expected |= {"marked": np.ones(2, np.float32), "conjugate": np.complex64([1 - 2j]), "negated": np.float32([-2])}
    expected["dtypes"] = {name: np.arange(1, 4).astype(name) for name in found["dtypes"]}
    same(found, expected)
    same(ju.load_pytree(tmp_path), expected)
    assert len(found["dtypes"]) == {"zip": 17, "legacy": 12}[form]
    assert np.shares_memory(found["grid"], found["sliced"]) and found["grid"].flags.writeable


@FORMATS
def test_a_whole_checkpoint(no_torch, tmp_path, form):
    ju.save_pytree(found := ju.load_weights(FILES / f"checkpoint.{form}.pt"), tmp_path)
    same(found["model"]["0"], LINEAR)
    same(ju.flatten_tree(found["model"]), dict(found["state_dict"]))
    assert found["hyper_parameters"] == {"device": "cuda:1", "dtype": "bfloat16", "shape": (2, 3)}
    assert found["callbacks"] == {
        "__main__.Callback": {"best": 0.25, "owner": {"callback": None}},
        "argparse.Namespace": None,
    }
    same(found["optimizer"]["state"], found["optimizer_states"][0]["state"])
    chex.assert_trees_all_equal(found["quantised"], found["by_channel"], LINEAR["weight"], strict=True)
    assert (found["sparse"]["indices"].tolist(), found["sparse"]["shape"], found["meta"]) == (
        [[0, 1], [0, 1]],
        (2, 2),
        None,
    )


def test_zips_of_other_machines_and_tools(tmp_path):
    def big_endian(name, data):
        return (
            np.frombuffer(data, "<f4").byteswap().tobytes()
            if name.startswith("data/")
            else data.replace(b"little", b"big")
        )

    for data in (rezipped(big_endian), rezipped(lambda name, data: data, zipfile.ZIP_DEFLATED)):
        (tmp_path / "model.pt").write_bytes(data)
        same(ju.load_weights(tmp_path / "model.pt"), LINEAR)


@pytest.mark.parametrize(
    "words, change",
    {
        "not in it": lambda name, data: None if name == "data/0" else data,
        "not of the size": lambda name, data: data + b"1234" if name == "data/0" else data,
        "outside its storage": lambda name, data: data.replace(b"QK\x00K\x02K\x03", b"QK\x01K\x02K\x03"),
        "not counts": lambda name, data: data.replace(b"K\x03K\x01\x86", b"J\xfd\xff\xff\xffK\x01\x86"),
        "mkdir.*torch.load": lambda name, data: data.replace(b"torch._utils\n_rebuild_tensor_v2", b"os\nmkdir"),
    }.items(),
)
def test_damage_is_named(tmp_path, words, change):
    (tmp_path / "model.pt").write_bytes(rezipped(change))
    with pytest.raises(ValueError, match=f"model.pt.*{words}"):
        ju.load_weights(tmp_path / "model.pt")


def test_a_subclass_is_rebuilt_by_no_other_function(tmp_path):
    (tmp_path / "a").write_bytes(b"ctorch._tensor\n_rebuild_from_type_v2\n(cos\nMkdir\nN(Vmade\ntNtR.")
    with pytest.raises(ValueError, match="os.Mkdir"):
        ju.load_weights(tmp_path / "a")


def test_a_storage_is_read_once_and_in_pieces(tmp_path):
    def grown(name, data):
        return bytes(2**25) if name == "data/0" else data.replace(b"K\x06t", b"J\x00\x00\x80\x00t")

    (tmp_path / "model.pt").write_bytes(rezipped(grown))
    tracemalloc.start()
    found = ju.load_weights(tmp_path / "model.pt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert not found["weight"].any() and 2**25 < peak < 1.1 * 2**25


def test_shards_with_an_index(tmp_path):
    (tmp_path / "pytorch_model-00001-of-00002.bin").write_bytes((FILES / "linear.zip.pt").read_bytes())
    (tmp_path / "pytorch_model-00002-of-00002.bin").write_bytes((FILES / "views.legacy.pt").read_bytes())
    (tmp_path / "training_args.bin").write_bytes(pickle.dumps({}))
    places = {name: f"pytorch_model-0000{i}-of-00002.bin" for name, i in {"weight": 1, "bias": 1, "grid": 2}.items()}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    same(ju.load_weights(tmp_path), LINEAR | {"grid": GRID})


@pytest.mark.slow
def test_against_torch_load(tmp_path):
    torch = pytest.importorskip("torch")
    from pytorch_files import write_files

    def plain(x):
        x = x.detach().resolve_conj().resolve_neg()
        return str(x.dtype).removeprefix("torch."), tuple(x.shape), x.to(torch.complex128).tolist()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        write_files(tmp_path)
        torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(tmp_path / "script.pt")
        torch.export.save(torch.export.export(torch.nn.Linear(1, 1), (torch.ones(1),)), tmp_path / "program.pt2")
    for path in [path for folder in (FILES, tmp_path) for path in folder.glob("[lv]*.[lz]*.pt")]:
        theirs = jax.tree.map(plain, torch.load(path, weights_only=True, map_location="cpu"))
        assert (
            jax.tree.map(lambda x: (x.dtype.name, x.shape, x.astype(complex).tolist()), ju.load_weights(path)) == theirs
        )
    for name, words in {"script.pt": "is a TorchScript", "program.pt2": "torch.export"}.items():
        with pytest.raises(ValueError, match=words):
            ju.load_weights(tmp_path / name)
    torch.serialization.set_crc32_options(False)
    torch.save({"w": torch.ones(2)}, tmp_path / "unchecked.pt")
    torch.serialization.set_crc32_options(True)
    assert ju.load_weights(tmp_path / "unchecked.pt")["w"].tolist() == [1, 1]


@pytest.mark.slow
def test_live_tensors_are_imported():
    torch = pytest.importorskip("torch")
    grid = torch.arange(6.0).reshape(2, 3)
    theirs = [torch.nn.Parameter(grid), grid.bfloat16(), grid.to(torch.float8_e4m3fn), grid.to_sparse(), grid.long()]
    found = ju.import_weights([jnp.zeros((3, 2))] * 5, theirs, transform=lambda name, array: array.transpose(1, 0))
    chex.assert_trees_all_equal(*found, LINEAR["weight"].T)
    assert ju.import_weights(jnp.zeros(()), torch.tensor(2, dtype=torch.bfloat16)) == 2


@pytest.mark.slow
def test_transformers_there_and_back(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16, bos_token_id=0, eos_token_id=0)
    model = transformers.GPT2LMHeadModel(config).eval()
    model.save_pretrained(tmp_path / "theirs", max_shard_size=4000)
    ours = jax.tree.map(jnp.asarray, ju.load_weights(tmp_path / "theirs"))
    ju.export_weights(ours, tmp_path / "ours/model.safetensors")
    config.save_pretrained(tmp_path / "ours")
    back, tokens = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "ours"), torch.arange(5)[None]
    assert torch.equal(back(tokens).logits, model(tokens).logits)
