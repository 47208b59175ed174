from looptrain.data.source import code_digest as code_digest
