"""A model's ONNX graph, run by onnxruntime."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from weproxy.kernels.jit import Floats
from weproxy.models.files import Files
from weproxy.models.model import UnusableModel

SENTENCE_OUTPUT = "sentence_embedding"

_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_INTEGERS = {"tensor(int64)": np.int64, "tensor(int32)": np.int32}
_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")  # a tensor's external file, up to its name's length


def find_graph(files: Files) -> Path:
    """With the files that hold its weights, if they are apart."""
    for folder in ("onnx/", ""):
        if path := files.find(f"{folder}model.onnx"):
            for name in _external_files(path):
                files.find(folder + name)
            return path
    raise UnusableModel(
        "it has neither model.onnx nor onnx/model.onnx; name an ONNX export of it, such as those of Xenova and "
        "onnx-community on the hub, or make one with `optimum-cli export onnx`"
    )


def _external_files(graph: Path) -> set[str]:
    """Exporters name them as they like. Parsing the graph would take another library, and hold the GIL."""
    names, data = set(), b""
    with graph.open("rb") as file:
        while chunk := file.read(1 << 20):
            data = data[-256:] + chunk
            for match in _LOCATION.finditer(data):
                if (end := match.end() + ord(match[1])) <= len(data):
                    names.add(data[match.end() : end].decode(errors="replace"))
    return names


class Graph:
    def __init__(self, path: Path, threads: int) -> None:
        onnxruntime.disable_telemetry_events()  # in case it was imported before this package
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.force_spinning_stop", "1")  # or they keep their cores after a run
        options.enable_mem_pattern = False  # it would keep a plan for every shape
        options.log_severity_level = 4  # errors are raised too
        try:
            self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            raise UnusableModel("onnxruntime cannot read its graph or weights; fetch or export it again") from error

        inputs = {given.name: given.type for given in self._session.get_inputs()}
        if not {"input_ids", "attention_mask"} <= inputs.keys() <= _INPUTS or set(inputs.values()) - _INTEGERS.keys():
            raise UnusableModel(f"its graph takes {', '.join(inputs)}; export it for feature-extraction")
        self._input_types = {name: _INTEGERS[kind] for name, kind in inputs.items()}

        ranks = {output.name: len(output.shape) for output in self._session.get_outputs()}
        per_token = [name for name in ("token_embeddings", "last_hidden_state") if name in ranks]
        per_token += [name for name, rank in ranks.items() if rank == 3 and name != "logits"]
        self.token_output: str | None = per_token[0] if per_token else None
        self.has_sentence_output = SENTENCE_OUTPUT in ranks

    def run(self, texts: Sequence[NDArray[np.int32]], output: str) -> Floats:
        """Takes each text's token ids, and pads them at the end."""
        lengths = np.array([len(ids) for ids in texts])
        positions = np.arange(lengths.max())
        mask = positions < lengths[:, None]
        padded = np.zeros(mask.shape, np.int64)
        padded[mask] = np.concatenate(texts)
        inputs = {
            "input_ids": padded,
            "attention_mask": mask,
            "token_type_ids": np.zeros_like(padded),
            "position_ids": positions * mask,
        }
        feed = {name: inputs[name].astype(kind, copy=False) for name, kind in self._input_types.items()}
        return np.asarray(self._session.run([output], feed)[0], np.float32)
