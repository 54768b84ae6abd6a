"""The layer that reads sentences."""

import unicodedata
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import netrun
from netrun import system
from netrun.data.batches import Share
from netrun.data.text import pack, read_vocabulary
from netrun.errors import NetrunError
from netrun.workflows.datasets.vocabulary import vocabulary
from tests.helpers import build, layer, write

TEXT = "the cat sat\nthe café\nsat the dog down\n"
WORDS = ["<eos>", "<unk>", "the", "sat", "cat", "café"]


def text_layer(options="batch_size: 2 steps: 7", size=6, source="train.txt"):
    options = f'source: "{source}" vocabulary: "train.txt" vocabulary_size: {size} {options}'
    return layer("TextData", "", "word cont label", f"text_data_param {{ {options} }}", name="text")


def streams(net):
    out = net.forward()
    return [out[name].T.astype(int).tolist() for name in ("word", "cont", "label")]


@pytest.mark.parametrize(
    "saved",
    [
        TEXT,
        TEXT.strip(),
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        "\n \n" + TEXT.replace("\n", " \n\n\t").replace(" ", " \t"),
        TEXT.replace(" ", "\u00a0"),
        unicodedata.normalize("NFD", TEXT),
    ],
)
def test_a_text_however_it_was_saved(saved):
    Path("train.txt").write_bytes(saved.encode())
    assert streams(build(text_layer())) == [
        [[0, 2, 4, 3, 0, 2, 5], [0, 3, 2, 1, 1, 0, 0]],
        [[0, 1, 1, 1, 0, 1, 1], [0, 1, 1, 1, 1, 0, 0]],
        [[2, 4, 3, 0, 2, 5, 0], [3, 2, 1, 1, 0, -1, -1]],
    ]
    assert vocabulary("net.prototxt") == WORDS


def test_another_text_takes_the_training_texts_numbers():
    write("train.txt", TEXT), write("test.txt", "cat cat <unk> bird the")
    assert streams(build(text_layer("batch_size: 1 steps: 6", source="test.txt")))[2] == [[4, 4, 1, 1, 2, 0]]


def test_a_listed_vocabulary_gives_itself():
    assert read_vocabulary(Path(write("words.txt", "\n".join(WORDS))), 100) == WORDS


@pytest.mark.parametrize("seed", range(8))
def test_an_epoch_predicts_every_word_once(seed):
    random = np.random.default_rng(seed)
    sentences = [[f"w{n}" for n in random.integers(9, size=random.integers(1, 14))] for _ in range(30)]
    write("train.txt", "\n".join(map(" ".join, sentences)))
    net = build(text_layer(f"batch_size: 1 steps: {1 + 2 * seed} shuffle: true", 20))
    words, records = vocabulary("net.prototxt"), net.wiring.layers[0].layer.records
    expected = Counter(pair for s in sentences for pair in zip(["<eos>", *s], [*s, "<eos>"], strict=True))
    epochs = [np.concatenate([streams(net) for _ in range(records)], 1) for _ in range(2)]
    assert not np.array_equal(*epochs)
    for word, cont, label in epochs:
        real = label >= 0
        assert Counter((words[a], words[b]) for a, b in zip(word[real], label[real], strict=True)) == expected
        assert not cont[:, 0].any()
        assert not cont[word == 0].any()
        assert (real & (cont == 0)).sum() == sum(len(s) // (1 + 2 * seed) + 1 for s in sentences)
        assert np.array_equal(word[:, 1:][cont[:, 1:] == 1], label[:, :-1][cont[:, 1:] == 1])


def test_packing_wastes_little():
    lengths = np.random.default_rng(0).integers(1, 50, 2000).tolist()
    packed = pack(lengths, 64)
    assert sorted(index for stream in packed for index in stream) == list(range(2000))
    assert max(sum(lengths[index] for index in stream) for stream in packed) == 64
    assert sum(lengths) > 0.98 * 64 * len(packed)


def test_ranks_take_stretches_of_one_batch():
    write("train.txt", TEXT)
    whole, second = (build(text_layer(f"batch_size: {size} steps: 3 shuffle: true")) for size in (4, 2))
    second.wiring.layers[0].layer.loader.divide(Share(1, 1, 2))
    for _ in range(3):
        assert streams(second) == [rows[2:] for rows in streams(whole)]


@pytest.mark.parametrize(
    ("content", "definition", "message"),
    [
        (b"\n \n", text_layer(), "train.txt is empty"),
        (TEXT.encode("cp1252"), text_layer(), f"train.txt{'' if system.WINDOWS else ':2: this line'} is not UTF-8"),
        (TEXT.encode("utf-16"), text_layer(), "train.txt.* not UTF-8"),
        (b"a", text_layer("batch_size: 1"), "steps must be from 1"),
        (b"a", text_layer(size=2), "vocabulary_size must be from 3"),
        (b"a", text_layer().replace('vocabulary: "train.txt"', ""), "has no vocabulary; name the training text"),
    ],
)
def test_refused(content, definition, message):
    Path("train.txt").write_bytes(content)
    with pytest.raises(NetrunError, match=f"layer 'text'.*{message}"):
        build(definition, netrun.TEST)


@pytest.mark.parametrize("kind", ["BINARYPROTO", "HDF5"])
def test_weights_refuse_words_whose_numbers_have_changed(kind):
    embed = layer("Embed", "word", "vectors", "embed_param { input_dim: 6 num_output: 6 }")
    text = text_layer() + embed + layer("SoftmaxWithLoss", "vectors label", "loss", "softmax_param { axis: 2 }")
    Path("train.txt").write_bytes(TEXT.encode())
    write("net.prototxt", text)
    settings = write("solver.prototxt", f'net: "net.prototxt" snapshot_format: {kind} solver_mode: CPU')
    netrun.Solver(settings).snapshot()
    weights, state = (f"solver_iter_0.{name}" + ".h5" * (kind == "HDF5") for name in ("caffemodel", "solverstate"))
    netrun.Solver(settings).restore(state)

    Path("train.txt").write_bytes((TEXT + "cat cat\n").encode())
    for load in lambda: build(text).copy_from(weights), lambda: netrun.Solver(settings).restore(state):
        with pytest.raises(NetrunError, match="word 3 is 'sat' in .*, but 'cat' in train.txt; run `netrun vocabulary"):
            load()
    Path("words.txt").write_bytes("\n".join(vocabulary(weights)).encode())
    assert vocabulary(weights) == WORDS
    build(text.replace('vocabulary: "train.txt"', 'vocabulary: "words.txt"')).copy_from(weights)
    # New embeddings may have new words.
    fresh = embed.replace('name: "vectors"', 'name: "fresh"') + embed.replace('"word"', '"cont"').replace(
        'top: "vectors"', 'top: "other"'
    )
    build(text_layer() + fresh).copy_from(weights)
