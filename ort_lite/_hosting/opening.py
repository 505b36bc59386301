"""Opens a model: registers its operators with the chosen host, and recovers if the runtime refuses it."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import onnxruntime

from ort_lite._base.errors import LoadError
from ort_lite._base.source import Source
from ort_lite._defining import registry
from ort_lite._defining.operator import AnyOperator
from ort_lite._hosting import lending
from ort_lite._hosting.bridge import library
from ort_lite._hosting.extensions import coexistence
from ort_lite._hosting.failures import is_from_a_node, reraise_interrupt
from ort_lite._hosting.loading import BoundNode, CustomNode, Kernels, Loading, current_loading

Open = Callable[[str | bytes, onnxruntime.SessionOptions], Any]


@dataclass
class Opening:
    threads: int | None
    kernels: Kernels
    on_extensions: bool
    given_options: onnxruntime.SessionOptions | None
    operators: list[AnyOperator] = field(default_factory=registry.operators)
    records: list[CustomNode] = field(default_factory=list)
    translate_error: Callable[[Exception], None] | None = None
    check_feeds: Callable[[Any], None] | None = None
    _data_folder: str | None = None
    _references: dict[str, Any] = field(default_factory=dict)
    _registered: dict[bytes, AnyOperator] = field(default_factory=dict)
    _hosted: list[Any] = field(default_factory=list)

    def open(self, source: Source, open_model: Open, fallback: bool) -> None:
        try:
            self._attempt(source, open_model, needs_extensions=False)
        except Exception as error:
            reraise_interrupt(error)
            if is_from_a_node(error) or source.is_in_runtime_format():
                raise
            self._recover(error, source, open_model, fallback)

    def reopen(self, options: onnxruntime.SessionOptions, open_model: Callable[[], Any]) -> list[BoundNode]:
        """Everything that the runtime makes while ``open_model`` runs belongs to this session."""
        loading = Loading(self.kernels, self._registered)
        token = current_loading.set(loading)
        try:
            with lending.lent(options, self.threads, self._data_folder):
                open_model()
        finally:
            current_loading.reset(token)
        if loading.interruption:
            raise loading.interruption
        return loading.nodes

    def _attempt(self, source: Source, open_model: Open, needs_extensions: bool) -> None:
        options = self.given_options or onnxruntime.SessionOptions()
        source, rename = coexistence.move_contested_nodes(source, self.operators)
        if self.on_extensions:
            source = self._move_to_extensions(source, rename, needs_extensions)
        else:
            self._registered = library.register(options, self.operators, rename)
        if self.on_extensions or needs_extensions:
            coexistence.register_extensions(options)
        self._take_data_folder(source, options)
        nodes = self.reopen(options, functools.partial(open_model, source.data, options))
        renamed = [dataclasses.replace(record, name=name) for record, name, _ in self._hosted]
        self.records = [self._as_reported(record) for record in renamed or (node.record for node in nodes)]

    def _take_data_folder(self, source: Source, options: onnxruntime.SessionOptions) -> None:
        self._data_folder = source.folder_to_name
        if self._data_folder and options is not self.given_options:  # for good: the runtime logs each change
            lending.name_data_folder(options, self._data_folder)

    def _as_reported(self, record: CustomNode) -> CustomNode:
        reference = self._references.get(record.domain)
        return dataclasses.replace(record, domain=reference.original_domain, path="reference") if reference else record

    def _move_to_extensions(self, source: Source, rename: Callable[[str], str], needs_extensions: bool) -> Source:
        from ort_lite._hosting.extensions import host

        def bind(model: Any) -> list[BoundNode]:
            options, trial = onnxruntime.SessionOptions(), source.replaced_by(model)
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            self._registered = library.register(options, self.operators, rename)
            if needs_extensions:
                coexistence.register_extensions(options)
            self._take_data_folder(trial, options)
            return self.reopen(
                options, lambda: onnxruntime.InferenceSession(trial.data, options, ["CPUExecutionProvider"])
            )

        served = {(rename(operator.schema.domain), operator.schema.op_type) for operator in self.operators}
        model, self._hosted = host.adapt(source.parse(), served, bind)
        self.translate_error = host.reraise
        self.check_feeds = host.refuse_bad_feeds if any(body.takes_strings for *_, body in self._hosted) else None
        return source.replaced_by(model)

    def _recover(self, error: Exception, source: Source, open_model: Open, fallback: bool) -> None:
        from ort_lite.graphs._diagnosing.recovery import recover

        recovery = recover(source.data, source.folder, fallback)
        if recovery.model is not None or recovery.needs_extensions:
            self._references = recovery.references
            self.operators = [
                *self.operators,
                *(reference.operator for reference in recovery.references.values()),
            ]
            try:
                self._attempt(
                    Source(recovery.model.SerializeToString(), recovery.folder) if recovery.model else source,
                    open_model,
                    recovery.needs_extensions,
                )
            except Exception as second_error:
                error = second_error
            else:
                if recovery.warning:
                    warnings.warn(recovery.warning, stacklevel=5)
                return
        reraise_interrupt(error)
        if is_from_a_node(error):
            raise error from None
        if self.on_extensions and "Conflicting with a registered kernel" in str(error):
            raise LoadError("host='extensions' registers that library itself; pass options without it") from None
        if recovery.explanation:
            raise LoadError(recovery.explanation) from None
        if self.given_options and "is not a registered function/op" in str(error):
            raise LoadError(
                f"these SessionOptions were used before an operator was defined; make new ones ({error})"
            ) from None
        raise error from None
