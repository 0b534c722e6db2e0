"""Tune N-VR-PG with Optuna, which prunes a poor trial through the callback.

Needs `pip install optuna`. Run it with `python -m examples.optuna_search`.
"""

import optuna

import occupax as ox


def search(trials=30, episodes=10_000):
    problem = ox.Problem("FrozenLake8x8-v1", ox.Entropy(), discount=0.95)

    def evaluate_trial(trial):
        def report_and_prune(result):
            trial.report(result.history["value"][-5:].mean(), len(result.history["value"]))
            if trial.should_prune():
                raise optuna.TrialPruned

        # A new step size or seed does not recompile.
        step_size = trial.suggest_float("step_size", 1e-3, 3, log=True)
        algorithm = ox.NVRPG(step_size=step_size, batch_size=8, baseline=True)
        result = ox.learn(
            problem, algorithm, episodes=episodes, seed=trial.number, callback=report_and_prune
        )
        return result.value

    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=0),
        pruner=optuna.pruners.MedianPruner(n_warmup_steps=40),
    )
    study.optimize(evaluate_trial, n_trials=trials)
    return study


if __name__ == "__main__":
    study = search()
    print(f"best: {study.best_params}, with entropy {study.best_value:.3f}")
