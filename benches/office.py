"""A suite of seeded tasks for an office agent, each of which takes one tool call.

An office has house rules that no prompt states, such as the queue for each topic of a ticket. A check gives a reward of
one or zero, and for a failure a note that says what was wrong. Of the five kinds of task, two depend on two rules, two
on one rule, and one on none, so that a memory can also do harm.

Each split is an office with rules of its own. Tune on `development`, and run `held-out` only to report.
"""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

SYSTEM = "You are the assistant of an office. Carry out each request with exactly one tool call, and ask no questions."

PAST_TASKS = 150
NEW_TASKS = {"development": 50, "held-out": 200}

PEOPLE = ["Ana", "Bram", "Chen", "Dara", "Emil", "Farah", "Hana", "Ivo", "Kira", "Lars", "Noor", "Omar", "Pia", "Ravi"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
QUEUES = ["amber", "cobalt", "jade", "onyx", "ruby"]
PRIORITIES = ["low", "normal", "high", "urgent"]
ROOMS = ["Birch", "Cedar", "Maple", "Oak", "Willow"]
CARRIERS = ["Arrow", "Comet", "Falcon", "Zephyr"]
PACKINGS = ["box", "crate", "pouch", "tube"]

# A request words a topic in one of these ways, and a note calls it by its name.
TOPICS = {
    "billing": ["was charged twice", "got a wrong invoice", "asks about a charge on the bill"],
    "logins": ["cannot log in", "forgot the password", "is locked out of the account"],
    "deliveries": ["never got a parcel", "says the delivery is late", "got a parcel at the wrong address"],
    "crashes": ["says the app crashes", "sees the app freeze at the start", "reports a crash after the update"],
    "privacy": ["wants all personal data erased", "asks what personal data we hold", "objects to being tracked"],
}
MEETINGS = {
    "interviews": ["a job interview", "interviewing a candidate", "a second interview"],
    "demos": ["a product demo", "a demo for a client", "demonstrating the new release"],
    "training": ["a training session", "training the new hires", "a safety course"],
    "budget meetings": ["a budget meeting", "planning next year's budget", "a review of the budget"],
    "celebrations": ["a birthday party", "a farewell party", "celebrating the launch"],
}
EXPENSES = {
    "taxis": ["a taxi to the airport", "a cab ride", "a taxi home"],
    "meals": ["lunch with a client", "a team dinner", "a business lunch"],
    "hotels": ["a night at a hotel", "a hotel room", "two nights of lodging"],
    "software": ["a software licence", "an app subscription", "renewing the design software"],
    "stationery": ["printer paper", "pens and notebooks", "envelopes and paper clips"],
    "books": ["a textbook", "two reference books", "a book on management"],
}
PLANS = ["Starter", "Team", "Campus", "Partner"]
COUNTRIES = ["Brazil", "Canada", "Japan", "Kenya", "Norway", "Spain"]
GOODS = ["candles", "lamps", "maps", "mugs", "scarves"]
CHORES = ["water the plants", "send the report", "call the bank", "lock the door", "order coffee", "sign the lease"]


def tool(name: str, description: str, **properties: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def one_of(options: list[str]) -> dict[str, Any]:
    return {"type": "string", "enum": options}


TEXT = {"type": "string"}
INTEGER = {"type": "integer"}
TOOLS = [
    tool("file_ticket", "File a support ticket.", customer=TEXT, queue=one_of(QUEUES), priority=one_of(PRIORITIES)),
    tool("book_room", "Book a meeting room.", day=one_of(DAYS), room=one_of(ROOMS)),
    tool("ship_order", "Ship an order.", order=INTEGER, carrier=one_of(CARRIERS), packing=one_of(PACKINGS)),
    tool("log_expense", "Log an expense under an account number.", dollars=INTEGER, account=INTEGER),
    tool("set_reminder", "Remind a person of a chore.", person=TEXT, day=one_of(DAYS)),
]


@dataclass(frozen=True)
class Verdict:
    reward: int
    note: str | None


@dataclass(frozen=True)
class Task:
    request: str
    tool: str
    arguments: dict[str, str | int]
    # The house rule behind each argument that the request does not give.
    rules: dict[str, str]

    def check(self, reply: dict[str, Any]) -> Verdict:
        """`reply` is the assistant's message in a chat completion."""
        calls = [call["function"] for call in reply.get("tool_calls") or []]
        if [call["name"] for call in calls] != [self.tool]:
            return Verdict(0, " ".join([f"This takes one call of {self.tool}.", *self.rules.values()]))
        try:
            given = json.loads(calls[0]["arguments"])
        except json.JSONDecodeError:
            given = {}
        faults = [
            self.rules.get(name, f"The {name} should have been {value}.")
            for name, value in self.arguments.items()
            if given.get(name) != value
        ]
        return Verdict(0, " ".join(faults)) if faults else Verdict(1, None)


class Office:
    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)
        self.queues = self.assign(list(TOPICS), QUEUES)
        self.priorities = self.assign(PLANS, PRIORITIES)
        self.rooms = self.assign(list(MEETINGS), ROOMS)
        self.carriers = self.assign(COUNTRIES, CARRIERS)
        self.packings = self.assign(GOODS, PACKINGS)
        self.accounts = dict(zip(EXPENSES, self.random.sample(range(4000, 9000, 10), len(EXPENSES)), strict=True))
        self.requests: set[str] = set()

    def assign(self, cases: list[str], options: list[str]) -> dict[str, str]:
        """Uses the options as evenly as it can."""
        shuffled = self.random.sample(options, len(options))
        order = self.random.sample(cases, len(cases))
        return {case: shuffled[place % len(shuffled)] for place, case in enumerate(order)}

    def worded(self, wordings: dict[str, list[str]]) -> tuple[str, str]:
        name = self.random.choice(list(wordings))
        return name, self.random.choice(wordings[name])

    def ticket(self) -> Task:
        person = self.random.choice(PEOPLE)
        plan = self.random.choice(PLANS)
        topic, trouble = self.worded(TOPICS)
        requests = [
            f"{person}, who is on the {plan} plan, {trouble}. File a ticket.",
            f"Open a ticket for {person} ({plan} plan), who {trouble}.",
            f"Our {plan} customer {person} {trouble}. Please make a ticket.",
        ]
        queue = self.queues[topic]
        priority = self.priorities[plan]
        rules = {
            "queue": f"Tickets about {topic} go to the queue {queue}.",
            "priority": f"Customers on the {plan} plan get the priority {priority}.",
        }
        arguments: dict[str, str | int] = {"customer": person, "queue": queue, "priority": priority}
        return Task(self.random.choice(requests), "file_ticket", arguments, rules)

    def booking(self) -> Task:
        person = self.random.choice(PEOPLE)
        day = self.random.choice(DAYS)
        kind, purpose = self.worded(MEETINGS)
        requests = [
            f"Book a room on {day} for {purpose}, which {person} is organizing.",
            f"{person} needs a room for {purpose} on {day}.",
            f"Please reserve a room for {purpose}. {person} wants it on {day}.",
        ]
        room = self.rooms[kind]
        rules = {"room": f"We use the room {room} for {kind}."}
        return Task(self.random.choice(requests), "book_room", {"day": day, "room": room}, rules)

    def shipment(self) -> Task:
        order = self.random.randrange(100, 1000)
        country = self.random.choice(COUNTRIES)
        goods = self.random.choice(GOODS)
        requests = [
            f"Ship order {order}, some {goods}, to {country}.",
            f"Order {order} has {goods} for a shop in {country}. Send it off.",
            f"A buyer in {country} is waiting for {goods}. Please ship order {order}.",
        ]
        carrier = self.carriers[country]
        packing = self.packings[goods]
        rules = {
            "carrier": f"Orders to {country} go with the carrier {carrier}.",
            "packing": f"We pack {goods} in a {packing}.",
        }
        arguments: dict[str, str | int] = {"order": order, "carrier": carrier, "packing": packing}
        return Task(self.random.choice(requests), "ship_order", arguments, rules)

    def expense(self) -> Task:
        person = self.random.choice(PEOPLE)
        dollars = self.random.randrange(10, 400)
        kind, purchase = self.worded(EXPENSES)
        requests = [
            f"Log an expense of {dollars} dollars for {purchase}.",
            f"{person} paid {dollars} dollars for {purchase}. Log the expense.",
            f"Please record what {person} spent on {purchase}: {dollars} dollars.",
        ]
        account = self.accounts[kind]
        rules = {"account": f"Expenses for {kind} go to the account {account}."}
        return Task(self.random.choice(requests), "log_expense", {"dollars": dollars, "account": account}, rules)

    def reminder(self) -> Task:
        person = self.random.choice(PEOPLE)
        day = self.random.choice(DAYS)
        chore = self.random.choice(CHORES)
        requests = [
            f"Remind {person} on {day} to {chore}.",
            f"{person} has to {chore} on {day}. Set a reminder.",
            f"On {day}, please remind {person} to {chore}.",
        ]
        return Task(self.random.choice(requests), "set_reminder", {"person": person, "day": day}, {})

    def tasks(self, count: int) -> list[Task]:
        """The kinds take turns, and no request of this office comes twice."""
        kinds: list[Callable[[], Task]] = [self.ticket, self.booking, self.shipment, self.expense, self.reminder]
        tasks: list[Task] = []
        while len(tasks) < count:
            task = kinds[len(tasks) % len(kinds)]()
            if task.request not in self.requests:
                self.requests.add(task.request)
                tasks.append(task)
        return tasks


def split(name: str) -> tuple[list[Task], list[Task]]:
    """Returns the tasks to gain experience on, and the new ones to be tested on."""
    office = Office(name)
    return office.tasks(PAST_TASKS), office.tasks(NEW_TASKS[name])
