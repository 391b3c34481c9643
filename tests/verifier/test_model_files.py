"""Reading models and their data files, and the one line that says why one cannot be read."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from verify import ModelFileError
from verify._files import read_model

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
WEIGHT = np.arange(6, dtype="float32").reshape(2, 3)


def model_with(*arrays):
    weights = [numpy_helper.from_array(array, f"w{index}") for index, array in enumerate(arrays)]
    output = helper.make_tensor_value_info("y", weights[0].data_type, arrays[0].shape)
    return helper.make_model(
        helper.make_graph([helper.make_node("Identity", ["w0"], ["y"])], "g", [], [output], weights)
    )


def save_external(folder, *arrays):
    path = folder / "model.onnx"
    onnx.save(model_with(*arrays), path, save_as_external_data=True, location="weights.bin", size_threshold=0)
    return path


def refusal(path):
    with pytest.raises(ModelFileError) as caught:
        read_model(path)
    assert str(caught.value).isprintable()
    return str(caught.value)


@pytest.mark.parametrize("name", ["a b é.onnx", "model", "m.textproto", "m.json", "m.onnxtxt"])
def test_every_format(tmp_path, name):
    onnx.save(model_with(WEIGHT), tmp_path / name)
    model = read_model(str(tmp_path / name))
    assert model.folder == tmp_path.resolve()
    np.testing.assert_array_equal(model.array(model.proto.graph.initializer[0]), WEIGHT)


@pytest.mark.parametrize("name", ["m.textproto", "m.json", "m.onnxtxt"])
def test_text_as_windows_saves_it(tmp_path, name):
    path = tmp_path / name
    onnx.save(model_with(WEIGHT), path)
    clean = read_model(path).proto
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_model(path).proto == clean


@pytest.mark.parametrize("data_type", sorted(set(helper.get_all_tensor_dtypes()) - {TensorProto.STRING}))
def test_every_dtype_in_every_storage(tmp_path, data_type):
    array = np.array([1, 1, 0, 1, 1], "float32").astype(helper.tensor_dtype_to_np_dtype(data_type))
    model = read_model(save_external(tmp_path, np.zeros(3, "int8"), array))
    for tensor in (model.proto.graph.initializer[1], numpy_helper.from_array(array)):
        assert model.array(tensor).dtype == array.dtype
        assert model.array(tensor).tobytes() == array.tobytes()
    listed = helper.make_tensor("t", data_type, [5], array)
    assert model.array(listed).tobytes() == numpy_helper.to_array(listed).tobytes()


def test_large_data_is_mapped_read_only(tmp_path):
    model = read_model(save_external(tmp_path, np.zeros(2**18, "float32"), WEIGHT, np.zeros((0, 2))))
    large, small, empty = map(model.array, model.proto.graph.initializer)
    np.testing.assert_array_equal(small, WEIGHT)
    assert empty.shape == (0, 2)
    assert not large.flags.writeable
    with (tmp_path / "weights.bin").open("r+b") as file:
        file.write(np.float32(7).tobytes())
    assert large[0] == 7


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("m.onnx", b"", "is empty"),
        ("m.onnx", POINTER, "git lfs pull"),
        ("m.json", POINTER, "git lfs pull"),
        ("m.onnx", b"hello, world\n", "not an ONNX model"),
        ("m.onnx", b"PK\x03\x04rest", "zip archive"),
        ("m.onnx", b"\n<!DOCTYPE html>", "web page"),
        ("m.json", b'{"architectures": ["\\u001b"]}', "json format"),
        ("m.json", b"{}", "not an ONNX model"),
        ("m.textproto", b"graph { node { \x1b", "textproto format"),
        ("m.onnxtxt", b"g (float[2] x) => (", "onnxtxt format"),
        ("m.onnxtxt", b"\xff\xfeg\0", "utf-8"),
        ("new\nline\x1b.onnx", b"", "is empty"),
    ],
)
def test_unreadable_content(tmp_path, name, content, words):
    (tmp_path / name).write_bytes(content)
    assert words in refusal(tmp_path / name)


def test_a_file_cut_anywhere_in_its_graph_is_truncated(tmp_path):
    data, path = model_with(WEIGHT).SerializeToString(), tmp_path / "m.onnx"
    for length in range(2, len(data) - 6):
        path.write_bytes(data[:length])
        assert "truncated" in refusal(path)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs POSIX pipes")
def test_what_is_no_file(tmp_path):
    assert "does not exist" in refusal(tmp_path / "absent.onnx")
    assert "directory" in refusal(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert "no regular file" in refusal(tmp_path / "pipe")
    with pytest.raises(TypeError, match="not bytes"):
        read_model(b"\x08\x08")


@pytest.mark.parametrize(("content", "words"), [(None, "missing"), (POINTER, "git lfs pull"), (b"123", "needs 24")])
def test_unreadable_data_file(tmp_path, content, words):
    path, data = save_external(tmp_path, WEIGHT), tmp_path / "weights.bin"
    data.unlink() if content is None else data.write_bytes(content)
    assert "'weights.bin'" in refusal(path)
    assert words in refusal(path)


@pytest.mark.parametrize("location", ["../weights.bin", "{outside}/weights.bin", "link.bin", "up/weights.bin"])
def test_data_outside_the_folder(tmp_path, location):
    proto, folder = read_model(save_external(tmp_path, WEIGHT)).proto, tmp_path / "inner"
    folder.mkdir()
    (folder / "link.bin").symlink_to(tmp_path / "weights.bin")
    (folder / "up").symlink_to(tmp_path)
    proto.graph.initializer[0].external_data[0].value = location.format(outside=tmp_path)
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    assert "outside the model's folder" in refusal(folder / "m.onnx")


def test_a_proto_has_no_folder(tmp_path):
    proto = onnx.load(save_external(tmp_path, WEIGHT), load_external_data=False)
    model = read_model(proto)
    assert model.folder is None
    with pytest.raises(ModelFileError, match="Pass the model's path"):
        model.array(proto.graph.initializer[0])


def test_too_little_embedded_data():
    with pytest.raises(ModelFileError, match=r"holds 3 bytes, but its dims \[2\] need 8"):
        read_model(model_with(WEIGHT)).array(TensorProto(data_type=TensorProto.FLOAT, dims=[2], raw_data=b"123"))
