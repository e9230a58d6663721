"""ONNX Runtime's execution providers as engines: offered what they take, and stretches of that."""

import os
import re
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import ClassVar

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from collage import rules
from collage.backends.backend import EngineBackend
from collage.backends.engines import large_regions, may_leave_host
from collage.backends.provider_options import CUDA_OPTIONS, WEBGPU_OPTIONS, spelt
from collage.backends.provider_survey import left_to_cpu
from collage.backends.sizes import size_nodes
from collage.errors import DeviceError, InputError, suggestion, summary
from collage.files import digest, sha256
from collage.graph.extract import extract
from collage.graph.graph import Graph, Node
from collage.graph.host import model_file
from collage.graph.region import Region
from collage.graph.weights import save_with_weights
from collage.plan.target import BackendSpec, Setting, Target
from collage.runtime import providers
from collage.runtime.manifest import installed_version
from collage.runtime.providers import Provider, ProviderEngine

# No profile of the user's names its input.
_SMALLEST_MODEL = """<ir_version: 8, opset_import: ["": 17]>
    smallest (float[1] collage_probe) => (float[1] y) { y = Relu(collage_probe) }"""
_SOFTWARE_ADAPTER = "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"

Options = tuple[tuple[str, str], ...]


class ProviderBackend(EngineBackend):
    distribution = "onnxruntime"
    loader = "collage.runtime.providers:ProviderEngine"
    is_device = True
    provider: str
    option_names: ClassVar[Mapping[str, str]] = {}  # the provider's, where a setting's differs
    option_types: ClassVar[Mapping[str, type]] = {}  # of those that are passed on if they are given
    remedy: ClassVar[str] = "check its settings, libraries and driver"

    @property
    def options(self) -> Options:
        return tuple(
            (self.option_names.get(key, key), spelt(self.provider, value))
            for key, value in self.settings.items()
        )

    def missing(self) -> str | None:
        """What is plainly absent. Quick and quiet, as every default run asks."""
        return super().unavailable()

    def unavailable(self) -> str | None:
        if reason := self.missing():
            return reason
        failure = _failure_to_start(self.provider, self.options)
        return failure and f"{failure}: {self.remedy}"

    def identity(self) -> object:
        return super().identity(), _accelerators()

    def supported(self, graph: Graph) -> Iterable[Node]:
        """Where the provider is not at hand to say, it is taken to run whatever it may be given."""
        if self.unavailable():
            return filter(may_leave_host, graph.nodes)
        return _taken(self.provider, self.options, graph)

    def nodes_rule(self) -> rules.Rule:
        def offers(scope: Region) -> Iterable[rules.Offer]:
            return rules.op_predicate(set(self.supported(scope.graph)).__contains__).offers(scope)

        return rules.Rule(offers)

    def rule(self) -> rules.Rule:
        return large_regions(self.nodes_rule())

    def check(self, offer: rules.Offer) -> str | None:
        if size_names(offer.region.graph).issuperset(offer.region.names):
            return "it only works out sizes"
        return None if offer.region.inputs else "it has no inputs"

    def compile(self, model: Path, destination: Path) -> None:
        region = _with_named_nodes(onnx.load(model, load_external_data=False))
        sizes = [node.name for node in size_nodes(region.graph)]
        save_with_weights(region, model.parent, saved := providers.model_beside(destination))
        Provider(self.provider, _for_region(dict(self.options), saved), sizes).write(destination)
        ProviderEngine(destination, self.target.threads)  # It refuses what falls to the CPU.


class Cuda(ProviderBackend):
    provider = providers.CUDA
    default_settings: ClassVar[Mapping[str, Setting]] = {"device_id": 0, "tf32": False}
    option_names: ClassVar[Mapping[str, str]] = {"tf32": "use_tf32"}
    option_types = CUDA_OPTIONS
    remedy = "it needs an NVIDIA GPU, its driver, and pip install 'onnxruntime-gpu[cuda,cudnn]'"

    def missing(self) -> str | None:
        return missing_gpu_build(self.provider) or super().missing()


class WebGpu(ProviderBackend):
    provider = providers.WEBGPU
    distribution = "onnxruntime-ep-webgpu"
    option_types = WEBGPU_OPTIONS
    remedy = "it needs a GPU, and on Linux a Vulkan driver for it and libvulkan.so.1"

    def missing(self) -> str | None:
        if reason := super().missing():
            return reason
        try:
            # With the variable it always sees a device, and warns of that.
            if os.environ.get(_SOFTWARE_ADAPTER) == "1" or providers.is_listed(self.provider):
                return None
        except Exception as error:
            return f"it does not load ({summary(error)}): reinstall {self.distribution}"
        return f"no GPU was found: install its driver, or set {_SOFTWARE_ADAPTER}=1 to emulate one"

    def supported(self, graph: Graph) -> Iterable[Node]:
        sizes = size_names(graph)
        taken = super().supported(graph)
        return (node for node in taken if node.name in sizes or not _is_wrong_in_shaders(node))


class NamedProvider(ProviderBackend):
    """Any provider, under ONNX Runtime's name for it. Its settings are that provider's options."""

    def __init__(self, spec: BackendSpec, target: Target) -> None:
        super().__init__(spec, target)
        self.provider = spec.name
        for key, value in spec.settings.items():
            if not isinstance(value, Setting):
                raise InputError(
                    f"The backend {spec.name!r} has {key} = {value!r}: "
                    "give text, a number, true or false."
                )

    def missing(self) -> str | None:
        built_in = onnxruntime.get_available_providers()
        package = providers.plugin_module(self.provider).replace("_", "-")
        if self.provider in built_in or installed_version(package):
            return super().missing()
        known = onnxruntime.get_all_providers()
        hint = "" if self.provider in known else f". {suggestion(self.provider, known)}"
        return f"it is not installed: install a build of ONNX Runtime or a plug-in with it{hint}"


def is_provider_name(name: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9]+ExecutionProvider", name) is not None


def missing_gpu_build(provider: str) -> str | None:
    if provider in onnxruntime.get_available_providers():
        return None
    if version := installed_version("onnxruntime-gpu"):  # The two packages share one folder.
        return (
            f"onnxruntime has overwritten onnxruntime-gpu {version}: "
            "pip install --force-reinstall --no-deps onnxruntime-gpu"
        )
    return "it is not installed: pip install 'onnxruntime-gpu[cuda,cudnn]'"


@lru_cache(maxsize=8)
def size_names(graph: Graph) -> set[str]:
    """The nodes that only work out sizes."""
    return {name for node in size_nodes(extract(Region.whole(graph)).graph) for name in node.output}


def _accelerators() -> list[tuple[int, int]]:
    """This machine's GPUs and NPUs, by vendor and model."""
    devices = onnxruntime.capi.onnxruntime_pybind11_state.get_hardware_devices()
    cpu = onnxruntime.OrtHardwareDeviceType.CPU
    return sorted((each.vendor_id, each.device_id) for each in devices if each.type != cpu)


def _is_wrong_in_shaders(node: Node) -> bool:
    """Forms in which WebGPU departs from the host on values that samples seldom hold."""
    if node.op in ("Cast", "CastLike"):  # Shaders have no 64-bit integers.
        return node.outputs[0].dtype == np.int64
    if node.op == "Pow":  # It rounds integers to floats, and makes 0 of 0 to a negative power.
        base, power = node.reads
        is_float = base.dtype in (np.float16, np.float32)
        return not (is_float and power.is_constant and np.all(power.array() > 0))
    return node.op in ("Acosh", "Asinh", "ReduceLogSumExp")  # They overflow on the way.


def _for_region(options: dict[str, str], model: Path) -> dict[str, str]:
    """TensorRT's cache knows an engine by names alone, so it would serve one with other weights."""
    if not providers.is_on(options.get("trt_engine_cache_enable")):
        return options
    files = filter(Path.exists, [model, model.with_name(f"{model.name}.data")])
    contents = digest(*map(sha256, files), sorted(options.items()))
    prefix = options.get("trt_engine_cache_prefix", "collage")
    return options | {"trt_engine_cache_prefix": f"{prefix}-{contents}"}


def _with_named_nodes(model: onnx.ModelProto) -> onnx.ModelProto:
    """ONNX Runtime reports on nodes by their own names, which may be empty."""
    for position, node in enumerate(model.graph.node):
        node.name = f"node{position}"
    return model


@cache
def _failure_to_start(name: str, options: Options) -> str | None:
    model = onnx.parser.parse_model(_SMALLEST_MODEL)
    with tempfile.TemporaryDirectory() as folder, model_file(model, Path(folder)) as path:
        try:
            left_to_cpu(Provider(name, dict(options)), path)
        except DeviceError as error:
            return str(error)
    return None


@lru_cache(maxsize=8)
def _taken(name: str, options: Options, graph: Graph) -> list[Node]:
    region = Region.of(graph, (node.index for node in graph.nodes if may_leave_host(node)))
    model = _with_named_nodes(extract(region))
    left: set[str] = set()
    # If it fails on the whole, each region fails or stands by itself, with a reason.
    with suppress(DeviceError), model_file(model, graph.folder) as path:
        left.update(left_to_cpu(Provider(name, dict(options)), path))
    left -= {node.name for node in size_nodes(model.graph)}
    named = zip(region.nodes, model.graph.node, strict=True)
    return [node for node, proto in named if proto.name not in left]
