from numpy import ndarray

SIDE: int

def instruction_sets() -> list[str]: ...

class Rows:
    def __init__(self, positions: ndarray, sequences: ndarray, tables: ndarray, /) -> None: ...

class Cpu:
    def __init__(self, instruction_set: str, threads: int, /) -> None: ...
    def pack(self, weight: ndarray, columns: ndarray, matrix: ndarray, /) -> None: ...
    def unpack(self, matrix: ndarray, columns: ndarray, out: ndarray, /) -> None: ...
    def linear(self, x: ndarray, matrix: ndarray, bias: ndarray | None, gated: bool, out: ndarray, /) -> None: ...
    def add_norm(
        self, residual: ndarray, update: ndarray | None, weight: ndarray, eps: float, out: ndarray, /
    ) -> None: ...
    def rotate_and_store(
        self,
        qkv: ndarray,
        cos: ndarray,
        sin: ndarray,
        q_norm: ndarray | None,
        k_norm: ndarray | None,
        norm_first: bool,
        eps: float,
        rows: Rows,
        cache: ndarray,
        q: ndarray,
        /,
    ) -> None: ...
    def attend(
        self, q: ndarray, tau: ndarray, rows: Rows, cache: ndarray, out: ndarray, top: int, entropy: ndarray | None, /
    ) -> None: ...
    def sample(
        self, logits: ndarray, integers: ndarray, reals: ndarray, seen: ndarray, measure: bool, out: ndarray, /
    ) -> None: ...
