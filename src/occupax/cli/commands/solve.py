import occupax as ox
from occupax.cli import options
from occupax.cli.output import print_summary, redirect_user_output
from occupax.cli.output_paths import validate_output_file
from occupax.config.run_config import RunConfig

_MAX_JSON_ENTRIES = 10_000


@options.add_config_flags(options.SOLVE_FLAGS)
def solve(
    run_config: RunConfig,
    out: options.OutputDirectory = None,
    overwrite: options.Overwrite = False,
    policy_csv: options.PolicyCsv = None,
    as_json: options.Json = False,
) -> None:
    """Find an optimal policy for a known model, with an optimality certificate."""
    from occupax.config.problem_builder import build_problem
    from occupax.config.run_arguments import build_solve_arguments
    from occupax.export.policy_table import (
        build_policy_records,
        find_terminal_states,
        write_policy_csv,
    )
    from occupax.export.text_table import format_policy
    from occupax.results.run_directory import create_run_directory

    with create_run_directory(out, overwrite, run_config) as run_directory, redirect_user_output():
        validate_output_file(policy_csv, ".csv", overwrite=overwrite, run_config=run_config)
        problem = build_problem(run_config)
        result = ox.solve(problem, **build_solve_arguments(run_config))
        if run_directory:
            run_directory.save(result)
    policy = result.policy
    state_count, action_count = problem.model.shape
    terminal_states = find_terminal_states(problem.model)
    is_markov = policy.weights is None and not policy.spec.observes_accumulated_return
    entry_count = state_count * action_count * (problem.criterion.horizon or 1)
    records = None
    if is_markov and entry_count <= _MAX_JSON_ENTRIES:
        records = build_policy_records(policy, terminal_states)
    print_summary(result, as_json, policy=records)
    if not as_json and is_markov:
        print(f"\n{format_policy(policy, result.occupancy, problem.model)}")
    elif not as_json and not policy_csv:
        print("\nThe policy depends on more than the state. Save it with --policy-csv or --out.")
    if policy_csv:
        write_policy_csv(policy, policy_csv, terminal_states)
