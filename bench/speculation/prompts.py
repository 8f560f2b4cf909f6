"""Two sets of model-written texts that share nothing. Tune only on TUNING, so that HELD_OUT can judge."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Edit:
    text: str
    old: str
    new: str


@dataclass(frozen=True)
class Prompts:
    predicted: list[str]
    paragraphs: list[Edit]
    functions: list[Edit]  # each renames a parameter
    fields: dict[str, str]  # of a record, with their JSON types
    records: list[str]
    chat: list[str]
    streams: list[str]


TUNING = Prompts(
    predicted=[
        "Explain how a bicycle's gears work.",
        "Describe how paper is made.",
        "Write a short story about a lost kite.",
        "Give some advice on keeping houseplants alive.",
    ],
    paragraphs=[
        Edit(
            "The library opens at nine on Monday and closes at six. Visitors may borrow up to five books at "
            "a time, and can renew them online or at the front desk. The reading room on the second floor "
            "is kept quiet for study, while the ground floor has a corner for children and a small cafe. "
            "Late returns cost ten cents a day.",
            "Monday",
            "Tuesday",
        ),
        Edit(
            "To make the soup, chop two onions and fry them gently in butter until they are soft. Add the "
            "carrots, a bay leaf and a litre of stock, then simmer for twenty minutes. Take out the bay "
            "leaf, blend everything until it is smooth, and season with salt and pepper. Serve it hot with "
            "fresh bread.",
            "butter",
            "oil",
        ),
    ],
    functions=[
        Edit(
            "def count_words(lines):\n"
            "    counts = {}\n"
            "    for line in lines:\n"
            "        for word in line.lower().split():\n"
            "            if word not in counts:\n"
            "                counts[word] = 0\n"
            "            counts[word] += 1\n"
            "    return sorted(counts.items(), key=lambda pair: pair[1], reverse=True)",
            "lines",
            "rows",
        ),
        Edit(
            "def find_index(items, target):\n"
            "    low, high = 0, len(items) - 1\n"
            "    while low <= high:\n"
            "        middle = (low + high) // 2\n"
            "        if items[middle] == target:\n"
            "            return middle\n"
            "        if items[middle] < target:\n"
            "            low = middle + 1\n"
            "        else:\n"
            "            high = middle - 1\n"
            "    return -1",
            "items",
            "values",
        ),
    ],
    fields={
        "product_name": "string",
        "category": "string",
        "material": "string",
        "color": "string",
        "country_of_origin": "string",
        "price_in_dollars": "integer",
        "warranty_years": "integer",
        "units_in_stock": "integer",
    },
    records=[
        "The Folding Camp Table is sold as outdoor furniture. It is made of aluminium, comes in dark green "
        "and is built in Portugal. It costs 85 dollars and has a warranty of 2 years. We have 140 in stock.",
        "Our kitchenware range now has the Deep Roasting Pan, in black cast iron from France. There are 36 "
        "units in stock at 120 dollars each, and the warranty lasts 10 years.",
        "Made in Denmark from solid oak, the Tall Reading Lamp is the newest item in lighting. Its color is "
        "light brown. The price is 210 dollars with a warranty of 3 years, and 18 are in stock.",
        "We hold 525 units of the Roll Top Backpack, a piece of luggage in navy blue waxed canvas. It is "
        "sewn in Vietnam, sells for 64 dollars and is covered for 5 years.",
    ],
    chat=[
        "Why do the seasons change?",
        "What should I think about before getting a dog?",
        "Tell me about the history of railways.",
        "How can I get better at drawing?",
    ],
    streams=[
        f"{opening} {topic}."
        for opening, topics in {
            "Tell me about": ("volcanoes", "chess", "coral reefs", "windmills"),
            "Give a beginner some advice on": ("running", "baking", "camping", "saving money"),
            "Write a short story about": ("a lighthouse", "a snowstorm", "an old clock", "a hungry fox"),
            "Explain the uses of": ("magnets", "databases", "glass", "satellites"),
        }.items()
        for topic in topics
    ],
)

HELD_OUT = Prompts(
    predicted=[
        "Explain how a refrigerator keeps food cold.",
        "Describe how a river changes from its source to the sea.",
        "Write a short story about a robot that learns to garden.",
        "Give some advice on preparing for a job interview.",
    ],
    paragraphs=[
        Edit(
            "The ferry leaves the north pier every morning and reaches the island in about forty minutes. "
            "Tickets are sold at the harbour office, and bicycles travel free of charge. In rough weather "
            "the crossing may be delayed, so passengers should check the notice board before they set out. "
            "The last boat returns at sunset.",
            "morning",
            "afternoon",
        ),
        Edit(
            "Before painting the fence, scrub the boards with warm water and leave them to dry overnight. "
            "Sand any rough patches, cover the grass with an old sheet, and stir the tin well. Work from "
            "the top down with a wide brush, following the grain of the wood. A second coat can go on after "
            "four hours.",
            "brush",
            "roller",
        ),
    ],
    functions=[
        Edit(
            "def merge_ranges(ranges):\n"
            "    merged = []\n"
            "    for start, end in sorted(ranges):\n"
            "        if merged and start <= merged[-1][1]:\n"
            "            merged[-1][1] = max(merged[-1][1], end)\n"
            "        else:\n"
            "            merged.append([start, end])\n"
            "    return merged",
            "ranges",
            "spans",
        ),
        Edit(
            "def read_settings(path):\n"
            "    settings = {}\n"
            "    with open(path) as file:\n"
            "        for line in file:\n"
            "            line = line.strip()\n"
            '            if not line or line.startswith("#"):\n'
            "                continue\n"
            '            key, value = line.split("=", 1)\n'
            "            settings[key.strip()] = value.strip()\n"
            "    return settings",
            "path",
            "filename",
        ),
    ],
    fields={
        "tracking_code": "string",
        "contents": "string",
        "origin_city": "string",
        "destination_city": "string",
        "transport_mode": "string",
        "weight_in_kg": "integer",
        "number_of_boxes": "integer",
        "days_in_transit": "integer",
    },
    records=[
        "Shipment KT-4821 holds ceramic floor tiles. It left Valencia by truck and is bound for Lyon. Its "
        "48 boxes weigh 960 kg in all, and the journey takes 2 days.",
        "A load of roasted coffee beans is going from Santos to Rotterdam by ship under the tracking code "
        "BR-7730. It weighs 3200 kg, is packed in 160 boxes, and will be in transit for 19 days.",
        "We sent 12 boxes of spare engine parts by air from Osaka. They weigh 275 kg and should reach "
        "Toronto in 3 days. The tracking code is JP-1059.",
        "Under tracking code PL-6604, wool blankets weighing 540 kg are on their way to Milan by rail. The "
        "30 boxes were loaded in Krakow for a trip of 4 days.",
    ],
    chat=[
        "Why do some birds migrate?",
        "What makes a city a good place to live in?",
        "Tell me about the history of printing.",
        "How can I learn a new language faster?",
    ],
    streams=[
        f"{opening} {topic}?"
        for opening, topics in {
            "What is interesting about": ("deserts", "jazz", "octopuses", "bridges"),
            "How do I get started with": ("swimming", "photography", "knitting", "the guitar"),
            "Can you make up a tale about": ("a night train", "a paper boat", "a shy dragon", "a lost key"),
            "Why do people value": ("forests", "museums", "friendship", "maps"),
        }.items()
        for topic in topics
    ],
)

SETS = {"held-out": HELD_OUT, "tuning": TUNING}
