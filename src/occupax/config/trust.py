"""Require consent before importing the modules that a saved run's configuration names."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

import platformdirs

from occupax._support.errors import InputError
from occupax.config.run_config import RunConfig


def _find_code_references(run_config: RunConfig) -> list[str]:
    """Return the configuration's strings that may contain a `module:name`."""
    texts = (
        run_config.env,
        run_config.utility,
        *run_config.constraints,
        run_config.policy,
        run_config.algorithm,
    )
    return [text for text in texts if text and ":" in text]


def _get_marker_path(run_config: RunConfig) -> Path:
    """Return the path of the empty file whose existence marks `run_config` as trusted."""
    identity = [_find_code_references(run_config), run_config.env_args, run_config.folders]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    return platformdirs.user_state_path("occupax", appauthor=False) / "trusted" / digest


def record_trust(run_config: RunConfig) -> None:
    """Record that the user has run the code in `run_config` on this machine."""
    if _find_code_references(run_config):
        with suppress(OSError):
            marker_path = _get_marker_path(run_config)
            marker_path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            marker_path.touch()


def require_trust(run_config: RunConfig, is_granted: bool) -> None:
    """Raise if `run_config` names code, unless trust `is_granted` now or was recorded earlier."""
    if is_granted:
        record_trust(run_config)
        return
    references = _find_code_references(run_config)
    if references and not _get_marker_path(run_config).exists():
        raise InputError(
            f"This run was created elsewhere and names Python code: {references[0]!r}, with "
            f"arguments {run_config.env_args}. To import and run that code, add --trust (in "
            "Python, trust=True)."
        )
