"""Small problems with published optima, built from their published parameters."""

import occupax as ox


def build_forest(discount=0.9):
    """The forest example of pymdptoolbox (`mdptoolbox.example.forest`), with its defaults.

    https://github.com/sawcordwell/pymdptoolbox/blob/7c96789/src/mdptoolbox/mdp.py
    """
    oldest_age = 2
    fire_probability = 0.1
    rows = []
    for age, (wait_reward, cut_reward) in enumerate([(0, 0), (0, 1), (4, 2)]):
        rows += [
            (age, "wait", 0, fire_probability, wait_reward),
            (age, "wait", min(age + 1, oldest_age), 1 - fire_probability, wait_reward),
            (age, "cut", 0, 1, cut_reward),
        ]
    return ox.Problem(ox.TabularMDP.from_rows(rows, start=0), discount=discount)


def build_two_state():
    """Puterman, Markov Decision Processes, section 3.1, as given by QuantEcon.

    https://github.com/QuantEcon/QuantEcon.py/blob/13b436b/quantecon/markov/ddp.py
    """
    rows = [(0, 0, next_state, 0.5, 5) for next_state in (0, 1)]
    rows += [(0, 1, 1, 1, 10), (1, 0, 1, 1, -1)]
    return ox.Problem(ox.TabularMDP.from_rows(rows, start=0), discount=0.95)


def build_inventory():
    """Puterman, sections 3.2 and 4.6.1, as given by QuantEcon.

    https://github.com/QuantEcon/QuantEcon.py/blob/13b436b/quantecon/markov/tests/test_ddp.py
    """
    capacity = 3
    unit_price = 8
    demand_probabilities = (0.25, 0.5, 0.25)
    rows = []
    for stock in range(capacity + 1):
        for order in range(capacity - stock + 1):
            available = stock + order
            order_cost = 4 + 2 * order if order else 0
            holding_cost = available
            for demand, probability in enumerate(demand_probabilities):
                sales = min(demand, available)
                reward = unit_price * sales - order_cost - holding_cost
                rows.append((stock, order, available - sales, probability, reward))
    return ox.Problem(ox.TabularMDP.from_rows(rows, start=0), horizon=3)


def build_machine_maintenance():
    """Hillier and Lieberman's example, as given by Marmote, with the costs negated.

    https://github.com/MoussaMS/marmote/blob/24d243f/mdp-marmote/doc/html/source/example/exampleMDP21.rst
    """
    wear_probabilities = [
        {1: 7 / 8, 2: 1 / 16, 3: 1 / 16},
        {1: 3 / 4, 2: 1 / 8, 3: 1 / 8},
        {2: 1 / 2, 3: 1 / 2},
    ]
    defect_costs = (0, 1_000, 3_000)
    rows = [
        (wear, "run", next_wear, probability, -defect_costs[wear])
        for wear, distribution in enumerate(wear_probabilities)
        for next_wear, probability in distribution.items()
    ]
    rows += [(2, "overhaul", 1, 1, -4_000)]
    rows += [(wear, "replace", 0, 1, -6_000) for wear in (1, 2, 3)]
    return ox.Problem(ox.TabularMDP.from_rows(rows, start=0), average=True)


def build_risky_choice():
    """A chance constraint whose optimum is randomised, from the PRISM forum.

    https://groups.google.com/g/prismmodelchecker/c/aU21wQFo93I
    """
    win_probability = 3 / 8
    rows = [
        ("start", "safe", "no prize", 1, 0, 0, False),
        ("start", "risky", "prize", win_probability, 0, 0, False),
        ("start", "risky", "end", 1 - win_probability, 0, 1, True),
        ("no prize", "collect", "end", 1, 0, 0, True),
        ("prize", "collect", "end", 1, 1, 0, True),
    ]
    model = ox.TabularMDP.from_rows(rows, start="start", columns=("reward", "caught", "terminated"))
    return ox.Problem(model, horizon=2, constraints=[ox.Total("caught") <= 0.5])
