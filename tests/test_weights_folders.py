"""Which file of a folder is opened, Orbax's folders of every age, and URLs."""

import gzip
import json
import pickle
import shutil
import tarfile
from pathlib import Path

import chex
import fsspec
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from safetensors.numpy import save_file

import jaxutils as ju

DATA = Path(__file__).parent / "data"
ONE = np.ones(1)


def write_index(path, weight_map):
    path.write_text(json.dumps({"weight_map": weight_map}))


def test_formats_in_order_of_preference(tmp_path):
    save_file({"safetensors": ONE}, tmp_path / "model.safetensors")
    (tmp_path / "flax_model.msgpack").write_bytes(serialization.to_bytes({"msgpack": ONE}))
    shutil.copy(DATA / "pytorch/linear.zip.pt", tmp_path / "pytorch_model.bin")
    (tmp_path / "tf_model.h5").write_bytes(b"\x89HDF\r\n")
    for name in ("training_args.bin", "optimizer.pt", "._model.safetensors"):
        (tmp_path / name).write_bytes(pickle.dumps({}))
    for name, key in {
        "model.safetensors": "safetensors",
        "flax_model.msgpack": "msgpack",
        "pytorch_model.bin": "bias",
    }.items():
        assert key in ju.load_weights(tmp_path)
        (tmp_path / name).unlink()
    with pytest.raises(ValueError, match="Keras"):
        ju.load_weights(tmp_path)


@pytest.mark.parametrize("pattern", ["model-{}.safetensors", "flax_model-{}.msgpack", "pytorch_model-{}.bin"])
def test_some_shards_are_not_the_model(tmp_path, pattern):
    save_file({"a": ONE}, first := tmp_path / pattern.format("00001-of-00002"))
    with pytest.raises(ValueError, match="only 1 of a model's 2 shards"):
        ju.load_weights(tmp_path)
    assert list(ju.load_weights(first)) == ["a"]
    save_file({"b": ONE}, second := tmp_path / pattern.format("00002-of-00002"))
    assert list(ju.load_weights(tmp_path)) == ["a", "b"]
    shutil.copy(first, second)
    with pytest.raises(ValueError, match="several shards have 'a'"):
        ju.load_weights(tmp_path)


def test_an_index_beside_a_single_file_is_refused(tmp_path):
    save_file({"single": ONE}, tmp_path / "model.safetensors")
    save_file({"sharded": ONE}, shard := tmp_path / "model-00001-of-00001.safetensors")
    write_index(index := tmp_path / "model.safetensors.index.json", {"sharded": shard.name})
    assert list(ju.load_weights(index)) == ["sharded"]
    for _ in ("with its shard", "without it"):
        with pytest.raises(ValueError, match="Name one of model.safetensors.index.json, model.safetensors"):
            ju.load_weights(tmp_path)
        shard.unlink(missing_ok=True)


def test_an_index_beside_the_shards_of_another_save(tmp_path):
    save_file({"w": ONE}, tmp_path / "model-00001-of-00001.safetensors")
    write_index(tmp_path / "model.safetensors.index.json", {"w": "model-00001-of-00001.safetensors"})
    save_file({"a": ONE}, tmp_path / "model-00001-of-00002.safetensors")
    assert list(ju.load_weights(tmp_path)) == ["w"]
    save_file({"b": ONE}, tmp_path / "model-00002-of-00002.safetensors")
    with pytest.raises(ValueError, match="several weights files"):
        ju.load_weights(tmp_path)


def test_tied_weights_in_shards(tmp_path):
    save_file({"embed": ONE}, tmp_path / "1.safetensors", {"head": "embed", "format": "embed", "note": "other"})
    save_file({"norm": 2 * ONE}, tmp_path / "2.safetensors")
    index = {"weight_map": {"embed": "1.safetensors", "norm": "2.safetensors"}, "metadata": {"last": "norm", "size": 8}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    found = ju.load_weights(tmp_path)
    assert {name: x.item() for name, x in found.items()} == {"embed": 1, "head": 1, "norm": 2, "last": 2}


@pytest.mark.parametrize("name", ["model.eqx", "params.npz", "final", "weights.txt", "state.pkl.gz"])
@pytest.mark.parametrize("protocol", [0, 4])
def test_a_folder_with_one_weights_file_of_any_name(tmp_path, name, protocol):
    others = {"config.json": b"{}", "README.md": b"(c) Someone.", "loss.png": b"\x89PNG\r\n", ".gitkeep": b""}
    for other, content in (others | {"vocab.gz": gzip.compress(b"the\nof\n")}).items():
        (tmp_path / other).write_bytes(content)
    data = pickle.dumps({"w": ONE}, protocol)
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    assert ju.load_weights(tmp_path) == {"w": ONE}
    (tmp_path / "older").write_bytes(data)
    with pytest.raises(ValueError, match="several weights files"):
        ju.load_weights(tmp_path)


def test_a_run_folder_points_to_load_run(tmp_path):
    ju.Checkpoints(tmp_path / "checkpoints").save(1, {"w": ONE})
    for folder, remedy in ((tmp_path, "load_run"), (tmp_path / "checkpoints", "Checkpoints")):
        with pytest.raises(ValueError, match=f"Use {remedy}"):
            ju.load_weights(folder)


def test_sharded_msgpack_is_one_tree(tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.msgpack").write_bytes(serialization.to_bytes({"h": {"0.x": {name: ONE}}}))
    write_index(tmp_path / "flax_model.msgpack.index.json", {"h/0.x/a": "a.msgpack", "h/0.x/b": "b.msgpack"})
    assert ju.load_weights(tmp_path) == {"h": {"0.x": {"a": ONE, "b": ONE}}}


def test_the_newest_of_flax_checkpoint_files(tmp_path):
    for step in (9, 10):
        (tmp_path / f"checkpoint_{step}").write_bytes(serialization.to_bytes({"step": step}))
    assert ju.load_weights(tmp_path) == {"step": 10}


def test_names_of_files_stay_text(tmp_path):
    for names in (["a\x1b[2J.txt"], ["a\n.safetensors", "b\x1b.safetensors"]):
        for name in names:
            (tmp_path / name).touch()
        for path in (tmp_path, tmp_path / names[0]):
            with pytest.raises((ValueError, FileNotFoundError)) as error:
                ju.load_weights(path)
            assert str(error.value).isprintable()


@pytest.fixture
def old_orbax(tmp_path):
    "Folders that Orbax 0.2.7, 0.4.4 and 0.5.3 wrote of the tree in the test below."
    with tarfile.open(DATA / "old_orbax.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.mark.parametrize("name", ["0.2.7/agg", "0.2.7/allagg", "0.4.4/agg", "0.4.4/plain", "0.5.3/plain"])
def test_old_orbax(old_orbax, name):
    dense = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.ones(2, jnp.bfloat16)}
    for path in (old_orbax / name, old_orbax / name / "checkpoint"):
        found = ju.load_weights(path)
        assert (found["step"], found["name"], found["opt"][0]["mu"].tolist()) == (7, "run", [0, 1])
        chex.assert_trees_all_equal(found["params"]["dense"], dense, strict=True)
        assert type(found["params"]["dense"]["w"]) is np.ndarray and found["params"]["dense"]["w"].flags.writeable


def test_a_missing_chunk_of_old_orbax_is_named(old_orbax):
    (old_orbax / "0.2.7/agg/params.dense.w/0.0").unlink()
    with pytest.raises(ValueError, match="params.dense.w"):
        ju.load_weights(old_orbax / "0.2.7/agg")


@pytest.mark.parametrize("zarr3", [False, True])
def test_a_missing_chunk_of_new_orbax_is_named(tmp_path, zarr3):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=zarr3)
    ocp.Checkpointer(handler).save(tmp_path / "state", {"kernel": np.ones(2), "bias": np.zeros(2)})
    assert ju.load_weights(tmp_path / "state")["bias"].tolist() == [0, 0]
    (tmp_path / "state/kernel" / ("c/0" if zarr3 else "0")).unlink()
    with pytest.raises(ValueError, match="kernel"):
        ju.load_weights(tmp_path / "state")


def test_old_orbax_managers_and_bare_arrays(old_orbax):
    found = ju.load_weights(old_orbax / "0.4.4/mgr")
    assert (found["meta"], found["state"]["w"].tolist()) == ({"s": 10}, [10, 10])
    (old_orbax / "0.2.7/agg/checkpoint").unlink()
    assert ju.load_weights(old_orbax / "0.2.7/agg")["params"]["dense"]["w"].shape == (2, 3)


@pytest.mark.parametrize("name", ["checkpoint", "renamed"])
@pytest.mark.parametrize("version", ["0.2.7", "0.4.4"])
def test_placeholders_are_never_returned(old_orbax, version, name):
    (alone := old_orbax / "alone").mkdir()
    shutil.copy(old_orbax / version / "agg/checkpoint", alone / name)
    with pytest.raises(ValueError, match="Orbax"):
        ju.load_weights(alone / name)


@pytest.mark.parametrize("sizes", [{"shape": [10**6, 10**6]}, {"chunks": [10**6, 10**6]}, {"shape": [10**4, 10**3]}])
def test_orbax_cannot_claim_much(old_orbax, sizes):
    header = old_orbax / "0.2.7/agg/params.dense.w/.zarray"
    header.write_text(json.dumps(json.loads(header.read_text()) | sizes))
    with pytest.raises(ValueError, match="stand for too much"):
        ju.load_weights(old_orbax / "0.2.7/agg")


def test_a_manager_gives_its_newest_finished_step_on_the_host(tmp_path, caplog):
    rows = jax.NamedSharding(jax.make_mesh((4,), ("x",)), jax.P("x"))
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (9, 10):
            state = {"w": jax.device_put(np.arange(4) + step, rows), "key": jax.random.key(step)}
            manager.save(step, args=ocp.args.StandardSave(state))
    for unfinished in ("11", "12.orbax-checkpoint-tmp-1"):
        shutil.copytree(tmp_path / "9", tmp_path / unfinished, ignore=shutil.ignore_patterns("commit_success.txt"))
    for file in tmp_path.rglob("_sharding"):
        file.write_text(file.read_text().replace("[4]", "[512]"))
    caplog.clear()
    for path in (tmp_path, tmp_path / "10", tmp_path / "10/default", tmp_path / "10/default/_METADATA"):
        assert jax.tree.map(np.ndarray.tolist, ju.load_weights(path)) == {"w": [10, 11, 12, 13], "key": [0, 10]}
    assert not [record for record in caplog.records if record.levelname != "INFO"]
    shutil.rmtree(tmp_path / "10/default/ocdbt.process_0")
    shutil.rmtree(tmp_path / "10/default/d")
    with pytest.raises(ValueError, match="as an Orbax checkpoint"):
        ju.load_weights(tmp_path)


def test_orbax_items_of_one_array_or_key(tmp_path):
    items = {"array": ocp.args.ArraySave(np.arange(2)), "rng": ocp.args.JaxRandomKeySave(jax.random.key(7))}
    with ocp.CheckpointManager(tmp_path) as manager:
        manager.save(10, args=ocp.args.Composite(**items))
    shutil.copytree(tmp_path / "10/array", tmp_path / "model-9/array")
    (tmp_path / "10").rename(tmp_path / "model-10")  # Flax takes any prefix
    found = ju.load_weights(tmp_path)
    assert found["array"]["checkpoint"].tolist() == [0, 1]
    assert found["rng"]["jax_random_key"]["checkpoint"].tolist() == [0, 7]


def test_urls(old_orbax, monkeypatch):
    url, memory = f"memory://bucket/{old_orbax.name}", fsspec.filesystem("memory")
    memory.put(str(old_orbax / "0.4.4/mgr"), f"{url}/mgr", recursive=True)
    ju.export_weights({"w": ONE}, f"{url}/model/1.safetensors")
    ju.save_pytree([ONE], f"{url}/tree")
    memory.pipe(f"{url}/model/model.safetensors.index.json", b'{"weight_map": {"w": "1.safetensors"}}')
    memory.pipe({f"{url}/model/pytorch_model.bin": b"<html>", f"{url}/a.pkl": pickle.dumps([1])})
    fetched, get_file = [], type(memory).get_file
    monkeypatch.setattr(
        type(memory), "get_file", lambda self, path, to: fetched.append(path) or get_file(self, path, to)
    )
    assert ju.load_weights(f"{url}/model") == {"w": ONE} and ju.load_weights(f"{url}/mgr")["meta"] == {"s": 10}
    assert not [path for path in fetched if path.endswith(".bin") or "/9/" in path]
    assert ju.load_weights(f"{url}/tree") == ju.load_haiku_file(f"{url}/a.pkl") == [1]
    with pytest.raises(ValueError, match=f"{url}/model/pytorch_model.bin is an HTML"):
        ju.load_weights(f"{url}/model/pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=f"{url}/absent"):
        ju.load_weights(f"{url}/absent")


def test_every_path_expands_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    ju.export_weights({"w": ONE}, "~/model/model.safetensors")
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(1))
    assert ju.load_weights("~/model") == {"w": ju.load_haiku_file(Path("~/a.pkl"))} and not Path("~").exists()
    for call in (ju.load_weights, ju.load_haiku_file, lambda path: ju.export_weights([ONE], path)):
        with pytest.raises(ValueError, match="gs:"):
            call(Path("gs://bucket") / "model")


@pytest.mark.parametrize("name", ["checkpoint", "final.pkl"])
def test_one_weights_file_beside_someone_s_own_logs(tmp_path, name):
    (tmp_path / name).write_bytes(pickle.dumps({"w": ONE}))
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    assert ju.load_weights(tmp_path) == {"w": 1}


def test_a_saved_tree_beside_another_model_is_not_chosen(tmp_path):
    ju.save_pytree({"w": 2}, tmp_path)
    save_file({"w": ONE}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="model.safetensors, tree.safetensors"):
        ju.load_weights(tmp_path)
    assert ju.load_pytree(tmp_path) == ju.load_weights(tmp_path / "tree.safetensors") == {"w": 2}
