import occupax as ox
from occupax.cli import options
from occupax.cli.output import print_summary, redirect_user_output
from occupax.cli.output_paths import validate_output_file, validate_tabular_policy
from occupax.config.run_config import RunConfig


@options.add_config_flags(options.LEARN_FLAGS)
def learn(
    run_config: RunConfig,
    out: options.OutputDirectory = None,
    overwrite: options.Overwrite = False,
    checkpoint_every: options.CheckpointEvery = None,
    log: options.LogDirectory = None,
    policy_csv: options.PolicyCsv = None,
    as_json: options.Json = False,
) -> None:
    """Learn a policy from samples."""
    from occupax.api.final_result import add_evaluation
    from occupax.config.problem_builder import build_problem
    from occupax.config.run_arguments import build_learn_arguments
    from occupax.export.policy_table import find_terminal_states, write_policy_csv
    from occupax.results.run_directory import create_run_directory

    is_interrupted = False
    with redirect_user_output(), create_run_directory(out, overwrite, run_config) as run_directory:
        validate_output_file(policy_csv, ".csv", overwrite=overwrite, run_config=run_config)
        problem = build_problem(run_config)
        callback = ox.TensorBoard(log) if log else None
        if policy_csv:
            validate_tabular_policy(problem)
        arguments = build_learn_arguments(run_config)
        arguments.update(out=run_directory, checkpoint_every=checkpoint_every, callback=callback)
        try:
            result = ox.learn(problem, **arguments)
        except KeyboardInterrupt as interruption:
            # A run with a directory can be resumed. Any other reports its partial result.
            if run_directory or not hasattr(interruption, "result"):
                raise
            is_interrupted = True
            result = interruption.result
            if run_config.evaluate:
                result = add_evaluation(
                    problem, result, run_config.seed, run_config.evaluation_steps
                )
    print_summary(result, as_json)
    if policy_csv:
        terminal_states = result.terminal_states
        if isinstance(problem.env, ox.TabularMDP):  # These are known even without an evaluation.
            terminal_states = find_terminal_states(problem.env)
        write_policy_csv(result.policy, policy_csv, terminal_states)
    if is_interrupted:
        raise KeyboardInterrupt
