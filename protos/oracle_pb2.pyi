from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    dtype: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    def __init__(self, dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ...) -> None: ...

class NamedTensor(_message.Message):
    __slots__ = ("name", "tensor")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    name: str
    tensor: Tensor
    def __init__(self, name: _Optional[str] = ..., tensor: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class ModelRequest(_message.Message):
    __slots__ = ("model", "version")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    model: str
    version: str
    def __init__(self, model: _Optional[str] = ..., version: _Optional[str] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("name", "version", "inputs", "output_shape", "classes", "losses", "tunable", "weights_shared", "independent_rows", "repeatable", "outputs_shared", "device", "path", "limits", "queries", "replicas", "smoothing", "loss_versions", "pin")
    class Input(_message.Message):
        __slots__ = ("name", "dtype", "shape")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        name: str
        dtype: str
        shape: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, name: _Optional[str] = ..., dtype: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...
    class Tunable(_message.Message):
        __slots__ = ("name", "shape", "rms", "cost")
        NAME_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        RMS_FIELD_NUMBER: _ClassVar[int]
        COST_FIELD_NUMBER: _ClassVar[int]
        name: str
        shape: _containers.RepeatedScalarFieldContainer[int]
        rms: float
        cost: float
        def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., rms: _Optional[float] = ..., cost: _Optional[float] = ...) -> None: ...
    class Limits(_message.Message):
        __slots__ = ("request_bytes", "rows", "probes", "reply_values", "step_values", "weight_probe", "offset", "area")
        REQUEST_BYTES_FIELD_NUMBER: _ClassVar[int]
        ROWS_FIELD_NUMBER: _ClassVar[int]
        PROBES_FIELD_NUMBER: _ClassVar[int]
        REPLY_VALUES_FIELD_NUMBER: _ClassVar[int]
        STEP_VALUES_FIELD_NUMBER: _ClassVar[int]
        WEIGHT_PROBE_FIELD_NUMBER: _ClassVar[int]
        OFFSET_FIELD_NUMBER: _ClassVar[int]
        AREA_FIELD_NUMBER: _ClassVar[int]
        request_bytes: int
        rows: int
        probes: int
        reply_values: int
        step_values: int
        weight_probe: float
        offset: float
        area: int
        def __init__(self, request_bytes: _Optional[int] = ..., rows: _Optional[int] = ..., probes: _Optional[int] = ..., reply_values: _Optional[int] = ..., step_values: _Optional[int] = ..., weight_probe: _Optional[float] = ..., offset: _Optional[float] = ..., area: _Optional[int] = ...) -> None: ...
    class Smoothing(_message.Message):
        __slots__ = ("input", "sigma", "n", "alpha")
        INPUT_FIELD_NUMBER: _ClassVar[int]
        SIGMA_FIELD_NUMBER: _ClassVar[int]
        N_FIELD_NUMBER: _ClassVar[int]
        ALPHA_FIELD_NUMBER: _ClassVar[int]
        input: str
        sigma: float
        n: int
        alpha: float
        def __init__(self, input: _Optional[str] = ..., sigma: _Optional[float] = ..., n: _Optional[int] = ..., alpha: _Optional[float] = ...) -> None: ...
    class LossVersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_SHAPE_FIELD_NUMBER: _ClassVar[int]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    TUNABLE_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_SHARED_FIELD_NUMBER: _ClassVar[int]
    INDEPENDENT_ROWS_FIELD_NUMBER: _ClassVar[int]
    REPEATABLE_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_SHARED_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    SMOOTHING_FIELD_NUMBER: _ClassVar[int]
    LOSS_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    PIN_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    inputs: _containers.RepeatedCompositeFieldContainer[Description.Input]
    output_shape: _containers.RepeatedScalarFieldContainer[int]
    classes: int
    losses: _containers.RepeatedScalarFieldContainer[str]
    tunable: _containers.RepeatedCompositeFieldContainer[Description.Tunable]
    weights_shared: bool
    independent_rows: bool
    repeatable: bool
    outputs_shared: bool
    device: str
    path: str
    limits: Description.Limits
    queries: _containers.RepeatedScalarFieldContainer[str]
    replicas: int
    smoothing: Description.Smoothing
    loss_versions: _containers.ScalarMap[str, str]
    pin: str
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Description.Input, _Mapping]]] = ..., output_shape: _Optional[_Iterable[int]] = ..., classes: _Optional[int] = ..., losses: _Optional[_Iterable[str]] = ..., tunable: _Optional[_Iterable[_Union[Description.Tunable, _Mapping]]] = ..., weights_shared: _Optional[bool] = ..., independent_rows: _Optional[bool] = ..., repeatable: _Optional[bool] = ..., outputs_shared: _Optional[bool] = ..., device: _Optional[str] = ..., path: _Optional[str] = ..., limits: _Optional[_Union[Description.Limits, _Mapping]] = ..., queries: _Optional[_Iterable[str]] = ..., replicas: _Optional[int] = ..., smoothing: _Optional[_Union[Description.Smoothing, _Mapping]] = ..., loss_versions: _Optional[_Mapping[str, str]] = ..., pin: _Optional[str] = ...) -> None: ...

class Budget(_message.Message):
    __slots__ = ("remaining",)
    REMAINING_FIELD_NUMBER: _ClassVar[int]
    remaining: int
    def __init__(self, remaining: _Optional[int] = ...) -> None: ...

class WeightsReply(_message.Message):
    __slots__ = ("name", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: Tensor
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class WeightCoordinates(_message.Message):
    __slots__ = ("indices",)
    INDICES_FIELD_NUMBER: _ClassVar[int]
    indices: _containers.RepeatedCompositeFieldContainer[NamedTensor]
    def __init__(self, indices: _Optional[_Iterable[_Union[NamedTensor, _Mapping]]] = ...) -> None: ...

class WeightDirections(_message.Message):
    __slots__ = ("seeds", "scales", "rank", "factor_seed")
    class ScalesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    FACTOR_SEED_FIELD_NUMBER: _ClassVar[int]
    seeds: _containers.RepeatedScalarFieldContainer[int]
    scales: _containers.ScalarMap[str, float]
    rank: int
    factor_seed: int
    def __init__(self, seeds: _Optional[_Iterable[int]] = ..., scales: _Optional[_Mapping[str, float]] = ..., rank: _Optional[int] = ..., factor_seed: _Optional[int] = ...) -> None: ...

class Offset(_message.Message):
    __slots__ = ("dense", "cached", "steps", "sizes")
    DENSE_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    dense: _containers.RepeatedCompositeFieldContainer[NamedTensor]
    cached: bytes
    steps: WeightDirections
    sizes: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, dense: _Optional[_Iterable[_Union[NamedTensor, _Mapping]]] = ..., cached: _Optional[bytes] = ..., steps: _Optional[_Union[WeightDirections, _Mapping]] = ..., sizes: _Optional[_Iterable[float]] = ...) -> None: ...

class InputProbes(_message.Message):
    __slots__ = ("input", "coordinates", "directions", "cosines", "basis")
    class Seeds(_message.Message):
        __slots__ = ("seeds", "first_row")
        SEEDS_FIELD_NUMBER: _ClassVar[int]
        FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
        seeds: _containers.RepeatedScalarFieldContainer[int]
        first_row: int
        def __init__(self, seeds: _Optional[_Iterable[int]] = ..., first_row: _Optional[int] = ...) -> None: ...
    class Cosines(_message.Message):
        __slots__ = ("frequencies",)
        FREQUENCIES_FIELD_NUMBER: _ClassVar[int]
        frequencies: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, frequencies: _Optional[_Iterable[int]] = ...) -> None: ...
    INPUT_FIELD_NUMBER: _ClassVar[int]
    COORDINATES_FIELD_NUMBER: _ClassVar[int]
    DIRECTIONS_FIELD_NUMBER: _ClassVar[int]
    COSINES_FIELD_NUMBER: _ClassVar[int]
    BASIS_FIELD_NUMBER: _ClassVar[int]
    input: str
    coordinates: Tensor
    directions: InputProbes.Seeds
    cosines: InputProbes.Cosines
    basis: Tensor
    def __init__(self, input: _Optional[str] = ..., coordinates: _Optional[_Union[Tensor, _Mapping]] = ..., directions: _Optional[_Union[InputProbes.Seeds, _Mapping]] = ..., cosines: _Optional[_Union[InputProbes.Cosines, _Mapping]] = ..., basis: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Noise(_message.Message):
    __slots__ = ("input", "sigma", "seeds", "first_draw", "draws")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    SIGMA_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_DRAW_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    input: str
    sigma: float
    seeds: Tensor
    first_draw: int
    draws: int
    def __init__(self, input: _Optional[str] = ..., sigma: _Optional[float] = ..., seeds: _Optional[_Union[Tensor, _Mapping]] = ..., first_draw: _Optional[int] = ..., draws: _Optional[int] = ...) -> None: ...

class QueryRequest(_message.Message):
    __slots__ = ("fragment", "model", "version", "request_id", "inputs", "targets", "loss", "offset", "want_labels", "want_losses", "want_outputs", "weight_coordinates", "weight_directions", "input_probes", "mu", "central", "per_row", "evaluations_to_follow", "noise", "tolerance", "curvature")
    FRAGMENT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    LOSS_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    WANT_LABELS_FIELD_NUMBER: _ClassVar[int]
    WANT_LOSSES_FIELD_NUMBER: _ClassVar[int]
    WANT_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_COORDINATES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_DIRECTIONS_FIELD_NUMBER: _ClassVar[int]
    INPUT_PROBES_FIELD_NUMBER: _ClassVar[int]
    MU_FIELD_NUMBER: _ClassVar[int]
    CENTRAL_FIELD_NUMBER: _ClassVar[int]
    PER_ROW_FIELD_NUMBER: _ClassVar[int]
    EVALUATIONS_TO_FOLLOW_FIELD_NUMBER: _ClassVar[int]
    NOISE_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    CURVATURE_FIELD_NUMBER: _ClassVar[int]
    fragment: bytes
    model: str
    version: str
    request_id: str
    inputs: _containers.RepeatedCompositeFieldContainer[NamedTensor]
    targets: Tensor
    loss: str
    offset: Offset
    want_labels: bool
    want_losses: bool
    want_outputs: bool
    weight_coordinates: WeightCoordinates
    weight_directions: WeightDirections
    input_probes: InputProbes
    mu: float
    central: bool
    per_row: bool
    evaluations_to_follow: int
    noise: Noise
    tolerance: float
    curvature: bool
    def __init__(self, fragment: _Optional[bytes] = ..., model: _Optional[str] = ..., version: _Optional[str] = ..., request_id: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[NamedTensor, _Mapping]]] = ..., targets: _Optional[_Union[Tensor, _Mapping]] = ..., loss: _Optional[str] = ..., offset: _Optional[_Union[Offset, _Mapping]] = ..., want_labels: _Optional[bool] = ..., want_losses: _Optional[bool] = ..., want_outputs: _Optional[bool] = ..., weight_coordinates: _Optional[_Union[WeightCoordinates, _Mapping]] = ..., weight_directions: _Optional[_Union[WeightDirections, _Mapping]] = ..., input_probes: _Optional[_Union[InputProbes, _Mapping]] = ..., mu: _Optional[float] = ..., central: _Optional[bool] = ..., per_row: _Optional[bool] = ..., evaluations_to_follow: _Optional[int] = ..., noise: _Optional[_Union[Noise, _Mapping]] = ..., tolerance: _Optional[float] = ..., curvature: _Optional[bool] = ...) -> None: ...

class QueryReply(_message.Message):
    __slots__ = ("charged", "first_row", "first_probe", "labels", "losses", "outputs", "differences", "votes")
    CHARGED_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    FIRST_PROBE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    LOSSES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    DIFFERENCES_FIELD_NUMBER: _ClassVar[int]
    VOTES_FIELD_NUMBER: _ClassVar[int]
    charged: int
    first_row: int
    first_probe: int
    labels: Tensor
    losses: Tensor
    outputs: Tensor
    differences: Tensor
    votes: Tensor
    def __init__(self, charged: _Optional[int] = ..., first_row: _Optional[int] = ..., first_probe: _Optional[int] = ..., labels: _Optional[_Union[Tensor, _Mapping]] = ..., losses: _Optional[_Union[Tensor, _Mapping]] = ..., outputs: _Optional[_Union[Tensor, _Mapping]] = ..., differences: _Optional[_Union[Tensor, _Mapping]] = ..., votes: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class QueryReplies(_message.Message):
    __slots__ = ("replies",)
    REPLIES_FIELD_NUMBER: _ClassVar[int]
    replies: _containers.RepeatedCompositeFieldContainer[QueryReply]
    def __init__(self, replies: _Optional[_Iterable[_Union[QueryReply, _Mapping]]] = ...) -> None: ...
