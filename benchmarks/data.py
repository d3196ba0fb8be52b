"""The data sets. A file is downloaded into a cache unless it is in the folder `$CTAGD_DATA`."""

import functools
import gzip
import os
import sysconfig
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pooch
from sklearn import datasets

# Fashion-MNIST is by Zalando Research, under the MIT licence. The checksums are theirs.
_FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
_FASHION_MD5 = {
    "train-images-idx3-ubyte.gz": "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
    "train-labels-idx1-ubyte.gz": "25c81989df183df01b3e8a0aad5dffbe",
    "t10k-images-idx3-ubyte.gz": "bef4ecab320f06d8554ea6380940ec79",
    "t10k-labels-idx1-ubyte.gz": "bb300cfdad3c16e7a12a480ee83cd310",
}

# Public-domain text, compiled by Andrej Karpathy.
_SHAKESPEARE_URL = (
    "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt"
)
_SHAKESPEARE_SHA256 = "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed"


class Split(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray


def digits() -> tuple[Split, Split]:
    """scikit-learn's digits: 1,408 to train on and 389 to test, with pixels from 0 to 1."""
    inputs, labels = datasets.load_digits(return_X_y=True)
    parts = np.split(np.random.default_rng(0).permutation(len(labels)), [1408])
    train, test = (Split(inputs[rows].astype(np.float32) / 16, labels[rows]) for rows in parts)
    return train, test


@functools.cache
def fashion_mnist() -> tuple[Split, Split]:
    """The training and test sets, as rows of 784 pixels from 0 to 1."""

    def read(name: str, header: int) -> np.ndarray:
        path = _fetch(name, _FASHION_URL + name, f"md5:{_FASHION_MD5[name]}")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    def split(prefix: str) -> Split:
        images = read(f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 784)
        labels = read(f"{prefix}-labels-idx1-ubyte.gz", 8)
        return Split(images.astype(np.float32) / 255, labels.astype(np.int32))

    return split("train"), split("t10k")


def tiny_shakespeare() -> str:
    path = _fetch("tinyshakespeare.txt", _SHAKESPEARE_URL, f"sha256:{_SHAKESPEARE_SHA256}")
    return path.read_text("utf-8")


@functools.cache
def python_library() -> bytes:
    """The source of Python's own library, some 30 MB; or the file `$CTAGD_TEXT`."""
    if text := os.environ.get("CTAGD_TEXT"):
        return Path(text).read_bytes()
    files = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("**/*.py"))
    return b"".join(path.read_bytes() for path in files if "site-packages" not in path.parts)


def _fetch(name: str, url: str, checksum: str) -> Path:
    folder = os.environ.get("CTAGD_DATA")
    if folder and (Path(folder) / name).exists():
        return Path(folder) / name
    return Path(pooch.retrieve(url, checksum, fname=name, path=pooch.os_cache("ctagd_optax")))
