"""`gradgate export`."""

from gradgate.export.options import ExportOptions
from gradgate.options.inference import SourceOptions
from gradgate.terminal import say


def export(loading: SourceOptions, options: ExportOptions) -> None:
    """Write a model in another tool's format.

    Those are the formats of transformers, PEFT, RWKV's tools, llama.cpp and entrenar. Each
    comes with a model card, and GGUF with a Modelfile for Ollama.
    """
    from gradgate.export.run import check_export, export_model
    from gradgate.inference import source_of

    check_export(options)  # before any download
    say(export_model(source_of(loading), options, loading.origins[0]))
