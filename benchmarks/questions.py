"""Many distinct, natural questions."""

import itertools
import random

ASKS = (
    "Explain {} to {}.",
    "Write a short talk on {} for {}.",
    "What is the best way to introduce {} to {}?",
    "Draft a letter about {}, addressed to {}.",
    "Which facts about {} would most surprise {}?",
    "Make up a story that teaches {} to {}.",
    "Plan an afternoon's lesson on {} for {}.",
    "How would you sum up {} for {}?",
)
TOPICS = (
    "the way vaccines work",
    "the fall of the Roman Empire",
    "compound interest",
    "the life of a star",
    "baking sourdough bread",
    "the rules of chess",
    "ocean tides",
    "the history of jazz",
    "public-key cryptography",
    "the migration of birds",
    "growing tomatoes on a balcony",
    "the causes of earthquakes",
    "the invention of writing",
    "getting a good night's sleep",
    "how aeroplanes stay in the air",
    "the Silk Road",
)
AUDIENCES = (
    "a curious ten-year-old",
    "a retired engineer",
    "a class of first-year students",
    "a journalist in a hurry",
    "somebody who is learning English",
    "a sceptical friend",
    "visitors to a museum",
    "a new colleague",
)


def shuffled_questions() -> list[str]:
    parts = itertools.product(ASKS, TOPICS, AUDIENCES)
    questions = [ask.format(topic, audience) for ask, topic, audience in parts]
    random.Random(0).shuffle(questions)
    return questions
