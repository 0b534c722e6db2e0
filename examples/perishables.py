"""Risk-averse ordering of a perishable stock, against the risk-neutral policy.

A shop orders crates each morning. They keep for two days, and the older sell first. The owner
cares about bad weeks: the mean profit of the worst tenth. Alone, that would let the shop close once
a week is safe, so the mean profit of all weeks counts too, a fifth as much.

    python examples/perishables.py [--small]
"""

import sys

import matplotlib.pyplot as plt
import numpy as np

import occupax as ox

UNIT_PRICE = 5
UNIT_COST = 3
TAIL_FRACTION = 0.1
DEMAND_PROBABILITIES = [0.25, 0.1, 0.1, 0.1, 0.1, 0.15, 0.2]  # For 0, 1, 2, … crates.


def simulate_day(stock, order, demand):
    """Return the crates left for tomorrow, and today's profit."""
    sold = min(stock + order, demand)
    return min(order, stock + order - sold), UNIT_PRICE * sold - UNIT_COST * order


def problem(small=False):
    rows = []
    crates = range(len(DEMAND_PROBABILITIES))
    for stock in crates:
        for order in crates:
            for demand, probability in enumerate(DEMAND_PROBABILITIES):
                next_stock, profit = simulate_day(stock, order, demand)
                rows.append((stock, order, next_stock, probability, profit))
    shop = ox.TabularMDP.from_rows(rows, start=0, name="perishables")
    utility = ox.CVaR(TAIL_FRACTION, of="return") + 0.2 * ox.Reward()
    return ox.Problem(shop, utility, horizon=4 if small else 7)


def simulate_week(policy, demands, seed):
    actor = policy.episode(seed)
    stock = 0
    profit = None
    total = 0
    for demand in demands:
        stock, profit = simulate_day(stock, actor.act(stock, reward=profit), demand)
        total += profit
    return total


def main(small=False):
    ordering_problem = problem(small)
    days = ordering_problem.criterion.horizon
    neutral = ox.Problem(ordering_problem.model, ox.Reward(), horizon=days)
    averse = ox.Problem(ordering_problem.model, ox.CVaR(TAIL_FRACTION, of="return"), horizon=days)
    results = {
        "risk-neutral": ox.evaluate(ordering_problem, ox.solve(neutral)),
        "learn": ox.learn(ordering_problem, episodes=500 if small else 3_000),
        "solve": ox.solve(ordering_problem),
    }
    weeks = np.random.default_rng(0).choice(
        len(DEMAND_PROBABILITIES), (100 if small else 3_000, days), p=DEMAND_PROBABILITIES
    )
    figure, panel = plt.subplots(figsize=(7, 3.6), layout="constrained")
    for name, result in results.items():
        profits = [
            simulate_week(result.policy, demands, seed) for seed, demands in enumerate(weeks)
        ]
        mean = ox.evaluate(neutral, result).value
        cvar = ox.evaluate(averse, result).value
        print(f"{name:13} worst tenth {cvar:6.2f}   mean {mean:5.2f}")
        panel.ecdf(profits, label=f"{name}: worst tenth {cvar:.1f}, mean {mean:.1f}")
    panel.axhline(TAIL_FRACTION, color="k", linestyle=":")
    panel.set(xlabel="profit in a week", ylabel="fraction of weeks below it")
    panel.legend()
    figure.savefig("perishables.png")
    return results


if __name__ == "__main__":
    main("--small" in sys.argv)
