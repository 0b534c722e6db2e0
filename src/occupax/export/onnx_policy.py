"""A policy as an ONNX model, from raw observations to probabilities and a sampled action."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from occupax._support.errors import InputError
from occupax._support.json_values import to_json_value
from occupax.export.onnx_graph import GraphBuilder
from occupax.policies import distributions, network
from occupax.policies.conversion import Uniform
from occupax.policies.policy import Policy
from occupax.policies.return_table import AccumulatedReturnTable
from occupax.policies.table import Table
from occupax.pytrees import Array

_BATCH_AXIS = "batch"
# Finite substitutes for log 0. A masked action must rank below one of zero probability.
_ZERO_PROBABILITY_LOGIT = -1e30
_MASKED_LOGIT = -2e38
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


def build_onnx_model(policy: Policy) -> Any:
    converter = _PolicyConverter(policy)
    env_spaces = policy.spec.env_spaces
    outputs = converter.add_architecture()
    if env_spaces.action_count:
        converter.add_categorical_outputs(outputs)
    else:
        converter.add_factored_outputs(outputs)
    properties = {
        "states": policy.states and list(policy.states),
        "actions": policy.actions and list(policy.actions),
        "weights": None if policy.weights is None else np.asarray(policy.weights).tolist(),
        "observation_space": json.loads(env_spaces.observation_space.layout),
        "action_space": json.loads(env_spaces.action_space.layout),
    }
    metadata = {
        name: json.dumps(to_json_value(value), default=str, allow_nan=False)
        for name, value in properties.items()
        if value
    }
    return converter.op.build_model(metadata)


class _PolicyConverter:
    """Adds a policy's nodes to a graph. An optional input is declared on its first use."""

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.spec = policy.spec
        self.op = op = GraphBuilder()
        space = self.spec.env_spaces.observation_space
        if (start := space.discrete_start) is not None:
            high = int(space.coordinates.high[0])
            observation = self._add_integer_input("observation", start, high, _BATCH_AXIS)
            self.vector = op.to_column(op.cast_to(observation, np.float32))
            self.state = op("Sub", observation, start)
        else:
            self.vector = self._add_vector_input()
            if self.spec.env_spaces.table_shape:
                low, _, strides = space.mixed_radix
                digits = op("Sub", op.cast_to(self.vector, np.int64), low)
                self.state = op("ReduceSum", op("Mul", digits, strides), [1], keepdims=0)

    def _add_integer_input(self, name: str, low: int, high: int, *shape: str) -> str:
        value = self.op.add_input(name, np.int64, *shape)
        is_valid = self.op.is_between(value, low, high)
        return self.op.add_check(value, np.int64, is_valid, f"{name}_must_be_from_{low}_to_{high}")

    def _add_vector_input(self) -> str:
        """Discrete coordinates must be integers within their bounds, and the others finite."""
        op = self.op
        space = self.spec.env_spaces.observation_space
        vector = op.add_input("observation", np.float32, _BATCH_AXIS, space.dimensions)
        is_discrete = space.coordinates.is_categorical | (space.value_count is not None)
        low = np.where(is_discrete, space.coordinates.low, -_MAX_FLOAT32)
        high = np.where(is_discrete, space.coordinates.high, _MAX_FLOAT32)
        is_integral = op("Or", op("Equal", op("Round", vector), vector), ~is_discrete)
        is_valid = op("And", op.is_between(vector, low, high), is_integral)
        error_name = "observation_must_be_in_observation_space"
        return op.add_check(vector, np.float32, is_valid, error_name)

    def _select_member(self, parameter: Array) -> Any:
        """`parameter` or, for a mixture, its slice for the `member` input."""
        if self.policy.weights is None:
            return parameter
        return self.op("Gather", parameter, self.member, axis=0)

    @cached_property
    def member(self) -> str:
        return self._add_integer_input("member", 0, len(self.policy.members) - 1)

    @cached_property
    def time(self) -> str:
        horizon = self.spec.criterion.horizon if self.policy.is_time_dependent else None
        return self._add_integer_input("time", 0, (horizon or 2**63) - 1, _BATCH_AXIS)

    @cached_property
    def accumulated_return(self) -> str:
        value = self.op.add_input("reward_so_far", np.float32, _BATCH_AXIS)
        is_finite = self.op.is_between(value, -_MAX_FLOAT32, _MAX_FLOAT32)
        return self.op.add_check(value, np.float32, is_finite, "reward_so_far_must_be_finite")

    def add_architecture(self) -> str:
        """Add the nodes that compute the parameters of the action distribution."""
        op = self.op
        architecture = self.spec.architecture
        if type(architecture) is network.Network:
            return self._add_network()
        if isinstance(architecture, AccumulatedReturnTable):
            return self._add_return_table()
        if isinstance(architecture, Uniform):
            zeros = op("Mul", op.select_columns(self.vector, [0]), 0.0)
            return op("Add", zeros, self._select_member(self.policy.params))
        if Table.compute_shape(self.spec) is None:
            raise InputError(
                "ONNX export supports only tabular policies and ox.Network. Export a custom "
                "architecture with its own library, from ox.load(run_directory).policy.params."
            )
        return self._add_table()

    def _add_table(self) -> str:
        op = self.op
        is_mixture = self.policy.weights is not None
        logits = self.policy.params
        if not self.spec.architecture.is_tabular:
            with np.errstate(divide="ignore"):
                logits = np.log([member.table() for member in self.policy.members])
            logits = logits if is_mixture else logits[0]
        row_index = self.state
        if logits.ndim - is_mixture == 3:
            row_index = op("Add", row_index, op("Mul", self.time, logits.shape[-2]))
        rows = logits.reshape(*logits.shape[:is_mixture], -1, logits.shape[-1])
        return self._gather_logits(rows, row_index)

    def _gather_logits(self, rows: Array, row_index: str) -> str:
        finite_rows = self._select_member(np.maximum(rows, _ZERO_PROBABILITY_LOGIT))
        return self.op("Gather", finite_rows, row_index, axis=0)

    def _add_return_table(self) -> str:
        op = self.op
        params = self.policy.params
        times = self._select_member(params["time"])
        states = self._select_member(params["state"])
        thresholds = self._select_member(params["up_to"])
        time = op("Min", self.time, self._select_member(params["time"][..., -1]))
        time_matches = op("Equal", op.to_column(time), times)
        state_matches = op("Equal", op.to_column(self.state), states)
        matches = op("And", time_matches, state_matches)
        return_matches = op("LessOrEqual", op.to_column(self.accumulated_return), thresholds)
        matches = op.cast_to(op("And", matches, return_matches), np.float32)
        first_match = op("ArgMax", matches, axis=1, keepdims=0)
        logits = self._gather_logits(params["logits"], first_match)
        return op("Mul", logits, op("ReduceMax", matches, axes=[1]))

    def _add_network(self) -> str:
        op = self.op
        spec = self.spec
        params = self.policy.params
        numeric_columns, one_hot_columns, one_hot_values = network.get_input_columns(
            spec.env_spaces.observation_space
        )
        inputs = [op.select_columns(self.vector, numeric_columns)] if len(numeric_columns) else []
        if len(one_hot_values):
            categories = op.select_columns(self.vector, one_hot_columns)
            one_hot = op("Equal", categories, one_hot_values.astype(float))
            inputs.append(op.cast_to(one_hot, np.float32))
        if spec.observes_time:
            time = op.to_column(op.cast_to(self.time, np.float32))
            if spec.criterion.horizon:
                inputs.append(op("Div", time, float(spec.criterion.horizon)))
            else:
                inputs.append(op("Sub", 1.0, op("Pow", spec.criterion.discount, time)))
        if spec.observes_accumulated_return:
            inputs.append(op.to_column(self.accumulated_return))
        mean = self._select_member(params["scaling"]["centre"])
        scale = self._select_member(params["scaling"]["spread"])
        hidden = op("Div", op("Sub", op("Concat", *inputs, axis=1), mean), scale)
        hidden = op.clip_values(hidden, -network.MAX_SCALED_INPUT, network.MAX_SCALED_INPUT)
        for depth, layer in enumerate(params["layers"]):
            hidden = op("Tanh", hidden) if depth else hidden
            hidden = op("MatMul", hidden, self._select_member(layer["weight"]))
            hidden = op("Add", hidden, self._select_member(layer["bias"]))
        return hidden

    def _sample_index(self, probabilities: str, action_count: int) -> str:
        """Inverse-CDF sampling from each row of `probabilities`."""
        op = self.op
        cumulative = op("CumSum", probabilities, 1)
        total = op.select_columns(cumulative, [action_count - 1])
        is_below = op("LessOrEqual", cumulative, op("Mul", op("RandomUniformLike", total), total))
        # A sample that rounds up to `total` must not pass the last action of positive probability.
        is_passed = op.cast_to(op("And", is_below, op("Less", cumulative, total)), np.int64)
        return op("ReduceSum", is_passed, [1], keepdims=0)

    def _apply_mask(self, logits: str, spans: list[slice]) -> str:
        """Add the `mask` input, which must allow a value in each span of logits."""
        op = self.op
        mask = op.add_input("mask", bool, _BATCH_AXIS, spans[-1].stop)
        flags = op.cast_to(mask, np.int64)
        counts = [op("ReduceSum", op.select_columns(flags, np.r_[span]), [1]) for span in spans]
        has_action = op("Greater", op("Concat", *counts, axis=1), 0)
        logits = op.add_check(logits, np.float32, has_action, "mask_must_allow_an_action")
        return op("Where", mask, logits, _MASKED_LOGIT)

    def add_categorical_outputs(self, logits: str) -> None:
        op = self.op
        action_mask = self.policy.action_mask
        env_spaces = self.spec.env_spaces
        action_count = env_spaces.action_count or 0
        space = env_spaces.action_space
        if action_mask is not None and action_mask.any(axis=1).all():
            state_mask = op("Gather", action_mask, self.state, axis=0)
            logits = op("Where", state_mask, logits, _MASKED_LOGIT)
        elif env_spaces.has_action_mask:
            logits = self._apply_mask(logits, [slice(0, action_count)])
        probabilities = op("Softmax", logits, axis=1)
        index = self._sample_index(probabilities, action_count)
        if space.discrete_start is not None:
            op.add_output("action", op("Add", index, space.discrete_start), np.int64, _BATCH_AXIS)
        else:
            action = op("Gather", space.to_coordinates(np.arange(action_count)), index, axis=0)
            op.add_output("action", action, np.int64, _BATCH_AXIS, space.dimensions)
        op.add_output("probabilities", probabilities, np.float32, _BATCH_AXIS, action_count)

    def add_factored_outputs(self, outputs: str) -> None:
        op = self.op
        env_spaces = self.spec.env_spaces
        distribution: Any = self.spec.distribution
        if env_spaces.has_action_mask:
            spans = [span for _, span, _ in distribution.categorical_components]
            outputs = self._apply_mask(outputs, spans)
        gaussian_indices = distribution.gaussian_indices
        offset, scale = env_spaces.action_scale
        samples = []
        coordinate_order = [*gaussian_indices]
        parameter_outputs = []
        if count := len(gaussian_indices):
            mean = op("Mul", op.select_columns(outputs, np.arange(count)), scale[gaussian_indices])
            mean = op("Add", mean, offset[gaussian_indices])
            log_std = op.select_columns(outputs, np.arange(count) + count)
            log_std = op.clip_values(log_std, *distributions.LOG_STD_BOUNDS)
            std = op("Mul", op("Exp", log_std), scale[gaussian_indices])
            samples.append(op("Add", mean, op("Mul", std, op("RandomNormalLike", mean))))
            parameter_outputs += [("mean", mean, count), ("deviation", std, count)]
        for coordinate, span, component in distribution.categorical_components:
            logits = op.select_columns(outputs, range(span.start, span.stop))
            probabilities = op("Softmax", logits, axis=1)
            index = self._sample_index(probabilities, component.action_count)
            index = op.to_column(op.cast_to(index, np.float32))
            samples.append(op("Add", index, offset[coordinate]))
            coordinate_order.append(coordinate)
            parameter_outputs.append(
                (f"probabilities_{coordinate}", probabilities, component.action_count)
            )
        low, high, is_integer, _ = env_spaces.action_space.coordinates
        action = op.select_columns(op("Concat", *samples, axis=1), np.argsort(coordinate_order))
        action = op.clip_values(op("Where", is_integer, op("Round", action), action), low, high)
        for name, value, width in [("action", action, len(coordinate_order)), *parameter_outputs]:
            op.add_output(name, value, np.float32, _BATCH_AXIS, width)
