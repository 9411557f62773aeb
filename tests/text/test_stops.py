import random

from redpoll.server.text.stops import StopFinder


def test_random_pieces_stop_where_a_search_of_the_whole_text_would():
    generator = random.Random(0)

    def word(most):
        return "".join(generator.choices("ab橶", k=generator.randint(0, most)))

    for _ in range(5000):
        stops, pieces = [word(5) for _ in range(3)], [word(3) for _ in range(8)]
        finder, sent, text = StopFinder(stops), "", ""
        for piece in pieces:
            sent, text = sent + finder.add(piece), text + piece
            starts = [text.find(stop) for stop in stops if stop and stop in text]
            assert bool(finder.found) == bool(starts)
            if starts:
                assert sent == text[: min(starts)]
                break
            assert not finder.held or any(stop.startswith(finder.held) for stop in stops)
        else:
            assert sent + finder.flush() == text
