"""Making a model on the cpu back end say given tokens, and watching what its decoder is asked."""

from gradgate.oracle.decoder import OracleDecoder


def script(monkeypatch, *replies):
    """Each sample says the next of these replies, or the last again, and then its last token."""
    said = {}

    def next_token(logits, counts, key, index, how):
        reply = said.setdefault(key, replies[min(len(said), len(replies) - 1)])
        return int(reply[min(index, len(reply) - 1)])

    monkeypatch.setattr("gradgate.oracle.decoder.next_token", next_token)


def watch(monkeypatch, method):
    """A list that gets the arguments of each call of a decoder's method."""
    calls, original = [], getattr(OracleDecoder, method)

    def watched(decoder, *arguments):
        calls.append(arguments)
        return original(decoder, *arguments)

    monkeypatch.setattr(OracleDecoder, method, watched)
    return calls
