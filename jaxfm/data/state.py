"""The saved form of an encoder: JSON values and numeric arrays. Model files depend on this layout.

JSON holds `field_names` and either `matrix` or `columns`. The arrays are `fields`, `seen`, and
for a matrix `with_gaps`, `scaled`, `scalings` and perhaps `kept`; for column i of a table,
`i.scaling`, `i.edges`, `i.filled`, or `i.integers` with the UTF-8 bytes `i.words` and their `i.offsets`.
docs/file-format.md lists those of `sides`.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float, Int
from scipy.sparse import csr_array

from jaxfm.data.arrow import TEXT, to_numpy
from jaxfm.data.basis import Basis
from jaxfm.data.cells import MEASURES
from jaxfm.data.columns import Id, Number, Tokens
from jaxfm.data.matrix_code import MatrixCode
from jaxfm.data.rows import row_starts
from jaxfm.data.scaling import Scaling
from jaxfm.data.side import Group, SideCode
from jaxfm.data.table_code import BinCode, BucketCode, ColumnCode, LabelCode, NumberCode
from jaxfm.data.vocabulary import Vocabulary

Arrays = dict[str, np.ndarray]
Code = MatrixCode | tuple[ColumnCode, ...]
Parts = tuple[
    Code, Int[np.ndarray, " features"], tuple[str, ...], Bool[np.ndarray, " features"], tuple[SideCode, ...]
]


def pack(
    code: Code,
    fields: Int[np.ndarray, " features"],
    field_names: tuple[str, ...],
    seen: Bool[np.ndarray, " features"],
    sides: tuple[SideCode, ...],
) -> tuple[dict[str, Any], Arrays]:
    meta: dict[str, Any] = {"field_names": list(field_names)}
    arrays = {"fields": fields, "seen": seen.astype(np.uint8)}
    if isinstance(code, MatrixCode):
        meta["matrix"] = {"width": int(code.width), "scale": code.kind.scale}
        arrays |= {"with_gaps": code.with_gaps, "scaled": code.scaled, "scalings": code.scalings}
        arrays |= {} if code.kept is None else {"kept": code.kept}
    else:
        meta["columns"] = [_pack_column(column, arrays, str(i)) for i, column in enumerate(code)]
        meta["sides"] = [_pack_side(side, arrays, f"side{i}") for i, side in enumerate(sides)]
    return meta, {key: np.ascontiguousarray(array) for key, array in arrays.items()}


def unpack(meta: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Parts:
    try:
        code: Code
        if "matrix" in meta:
            code = _unpack_matrix(meta["matrix"], arrays)
            size = code.n_columns + len(code.with_gaps)
        else:
            code = tuple(_unpack_column(column, arrays, str(i)) for i, column in enumerate(meta["columns"]))
            _require(len({str(column.name) for column in code}) == len(code), "column names repeat")
            _require(all(column.size for column in code), "a column has no features")
            size = sum(column.size for column in code)
        fields = _array(arrays, "fields", np.int32)
        seen = _array(arrays, "seen", np.uint8)
        names = tuple(_typed(name, str) for name in _typed(meta["field_names"], list))
        _require(len(fields) == len(seen) == size > 0, "the number of features is inconsistent")
        _require(fields.min() >= 0 and fields.max() == len(names) - 1, "fields do not match their names")
        sides = tuple(
            _unpack_side(side, arrays, f"side{i}", code) for i, side in enumerate(meta.get("sides", []))
        )
        _require((np.diff([side.column for side in sides]) > 0).all(), "sides are out of order")
        return code, fields.copy(), names, seen.astype(bool), sides
    except KeyError as error:
        raise ValueError(f"The saved encoder is damaged: it lacks {error}.") from error
    except (TypeError, ValueError, pa.ArrowException) as error:
        raise ValueError(f"The saved encoder is damaged: {error}") from error


def _pack_side(side: SideCode, arrays: Arrays, i: str) -> dict[str, Any]:
    """Only what is known of ids without training rows is kept id by id."""
    arrays |= {f"{i}.typical": side.typical, f"{i}.covariance": side.covariance}
    arrays |= {f"{i}.{name}": getattr(side, name).astype(np.uint8) for name in ("is_late", "has_attributes")}
    groups = []
    for g, group in enumerate(side.groups):
        late = group.late
        own = {
            "starts": late.indptr.astype(np.int64),
            "features": late.indices.astype(np.int32),
            "values": late.data,
        }
        arrays |= {f"{i}.{g}.{name}": array for name, array in (own | group.basis._asdict()).items()}
        columns = [_pack_column(code, arrays, f"{i}.{g}.{c}") for c, code in enumerate(group.codes)]
        groups.append({"is_history": group.is_history, "columns": columns})
    return {"column": side.column, "sample_size": float(side.sample_size), "groups": groups}


def _unpack_side(
    settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], i: str, code: Code
) -> SideCode:
    column = _typed(settings["column"], int)
    _require(isinstance(code, tuple) and 0 <= column < len(code), f"{i} belongs to no column")
    n_ids = _typed(_typed(code, tuple)[column], LabelCode).size
    groups = tuple(
        _unpack_group(group, arrays, f"{i}.{g}", n_ids) for g, group in enumerate(settings["groups"])
    )
    typical = _array(arrays, f"{i}.typical", np.float32)
    covariance = _array(arrays, f"{i}.covariance", np.float32, ndim=2)
    is_late = _array(arrays, f"{i}.is_late", np.uint8) > 0
    has_attributes = _array(arrays, f"{i}.has_attributes", np.uint8) > 0
    size = sum(len(group.basis.centre) for group in groups)
    shapes = typical.shape, covariance.shape, len(is_late), len(has_attributes)
    _require(
        size and shapes == ((size,), (size, size), n_ids, n_ids), f"the arrays of {i} do not fit together"
    )
    sample_size = _typed(settings["sample_size"], float)
    floats = [typical, covariance, *(part for group in groups for part in (*group.basis, group.late.data))]
    _require(sample_size > 0 and all(np.isfinite(part).all() for part in floats), f"{i} is out of range")
    return SideCode(column, groups, typical, covariance, sample_size, is_late, has_attributes)


def _unpack_group(settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], i: str, n_ids: int) -> Group:
    codes = tuple(_unpack_column(each, arrays, f"{i}.{c}") for c, each in enumerate(settings["columns"]))
    width = sum(each.size for each in codes)
    values = _array(arrays, f"{i}.values", np.float32)
    features = _array(arrays, f"{i}.features", np.int32)
    late = csr_array((values, features, _array(arrays, f"{i}.starts", np.int64)), (n_ids, width))
    late.check_format()
    centre = _array(arrays, f"{i}.centre", np.float32)
    projection = _array(arrays, f"{i}.projection", np.float32, ndim=2)
    _require(projection.shape == (width, len(centre)), f"{i}.projection has the wrong shape")
    return Group(codes, _typed(settings["is_history"], bool), Basis(projection, centre), late)


def _pack_column(column: ColumnCode, arrays: Arrays, i: str) -> dict[str, Any]:
    # Names are matched as text, so one that JSON cannot hold loses nothing by becoming text.
    name = int(column.name) if isinstance(column.name, np.integer) else column.name
    settings: dict[str, Any] = {
        "name": name if isinstance(name, int) else str(name),
        "has_gaps": column.has_gaps,
    }
    if isinstance(column, BucketCode):
        arrays[f"{i}.filled"] = column.filled.astype(np.uint8)
        return settings | {"kind": "id", "buckets": column.kind.buckets}
    if isinstance(column, BinCode):
        arrays[f"{i}.edges"] = column.edges
        settings |= {"kind": "number", "scale": column.kind.scale, "bins": column.kind.bins}
        return settings | {"measure": column.measure}
    if isinstance(column, NumberCode):
        settings |= {"kind": "number", "scale": column.kind.scale, "has_non_zeros": column.has_non_zeros}
        settings["measure"] = column.measure
        arrays[f"{i}.scaling"] = np.array(column.scaling, np.float64)
        return settings
    if isinstance(column.kind, Tokens):
        settings |= {"kind": "tokens", "separator": column.kind.separator}
    else:
        settings |= {"kind": "id", "all_distinct": column.all_distinct, "min_count": column.kind.min_count}
        settings |= {"has_rare": column.has_rare, "rare_share": column.rare_share}
    settings["is_text"] = column.is_text
    words = column.labels.words
    arrays[f"{i}.integers"] = column.labels.integers
    arrays[f"{i}.words"] = np.frombuffer("".join(words.to_pylist()).encode(), np.uint8)
    arrays[f"{i}.offsets"] = row_starts(to_numpy(pc.binary_length(words))).astype(np.int64)
    return settings


def _unpack_column(settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray], i: str) -> ColumnCode:
    name = _typed(settings["name"], str | int)
    has_gaps = _typed(settings["has_gaps"], bool)
    if settings["kind"] == "number":
        measure = settings["measure"]
        _require(measure is None or measure in MEASURES, f"{measure!r} is no measure")
        if (bins := settings.get("bins")) is not None:
            edges = _array(arrays, f"{i}.edges", np.float64)
            _require(np.isfinite(edges).all() and (np.diff(edges) > 0).all(), f"{i}.edges is not ascending")
            return BinCode(name, Number(settings["scale"], bins), has_gaps, edges, measure)
        scaling = Scaling(*_scalings(_array(arrays, f"{i}.scaling", np.float64)[None])[0].tolist())
        has_non_zeros = _typed(settings["has_non_zeros"], bool)
        return NumberCode(name, Number(settings["scale"]), has_gaps, scaling, has_non_zeros, measure)
    _require(settings["kind"] in ("id", "tokens"), f"{settings['kind']!r} is no kind of column")
    if (buckets := settings.get("buckets")) is not None:
        filled = _array(arrays, f"{i}.filled", np.uint8) > 0
        _require(len(filled) == buckets, f"{i}.filled has the wrong length")
        return BucketCode(name, Id(buckets=buckets), has_gaps, filled)
    text = _array(arrays, f"{i}.words", np.uint8)
    offsets = _array(arrays, f"{i}.offsets", np.int64)
    _require(len(offsets) > 0 and offsets[0] == 0 and offsets[-1] == len(text), f"{i}.offsets is wrong")
    words = pa.Array.from_buffers(TEXT, len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(text)])
    words.validate(full=True)
    _require(pc.greater_equal(words[:-1], words[1:]).true_count == 0, f"{i}.words is not ascending")
    labels = Vocabulary(_ascending(arrays, f"{i}.integers"), words)
    is_text = _typed(settings.get("is_text", False), bool)
    if settings["kind"] == "tokens":
        return LabelCode(name, Tokens(settings["separator"]), has_gaps, labels, False, is_text)
    kind = Id(min_count=settings.get("min_count", 1))
    all_distinct = _typed(settings["all_distinct"], bool)
    has_rare = _typed(settings.get("has_rare", False), bool)
    rare_share = _typed(settings.get("rare_share", 0.0), float)
    return LabelCode(name, kind, has_gaps, labels, all_distinct, is_text, has_rare, rare_share)


def _unpack_matrix(settings: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> MatrixCode:
    width = _typed(settings["width"], int)
    kept = _ascending(arrays, "kept") if "kept" in arrays else None
    with_gaps = _ascending(arrays, "with_gaps")
    scaled = _ascending(arrays, "scaled")
    for columns in (with_gaps, scaled) if kept is None else (with_gaps, scaled, kept):
        _require(((columns >= 0) & (columns < width)).all(), "a column is beyond the matrix's width")
    scalings = _scalings(_array(arrays, "scalings", np.float64, ndim=2))
    _require(len(scalings) == len(scaled), "scalings does not match scaled")
    return MatrixCode(Number(settings["scale"]), width, kept, with_gaps, scaled, scalings)


def _scalings(table: Float[np.ndarray, "columns 6"]) -> Float[np.ndarray, "columns 6"]:
    _require(table.shape[1] == len(Scaling._fields), "a scaling has the wrong length")
    scaling = Scaling(*table.T)
    positive = (scaling.unit > 0) & (scaling.deviation > 0) & (scaling.limit > 0)
    _require(np.isfinite(table[:, :-1]).all() and positive.all(), "a scaling is out of range")
    return table


def _ascending(arrays: Mapping[str, np.ndarray], key: str) -> Int[np.ndarray, " n"]:
    integers = _array(arrays, key, np.int64)
    _require((integers[1:] > integers[:-1]).all(), f"{key} is not ascending")
    return integers


def _array(arrays: Mapping[str, np.ndarray], key: str, dtype: type, ndim: int = 1) -> np.ndarray:
    array = np.asarray(arrays[key], order="C")
    _require(array.dtype == dtype and array.ndim == ndim, f"{key} has the wrong type or shape")
    return array


def _typed(value: Any, kind: Any) -> Any:
    _require(isinstance(value, kind), f"{value!r} has the wrong type")
    return value


def _require(holds: Any, problem: str) -> None:
    if not holds:
        raise ValueError(f"{problem}.")
