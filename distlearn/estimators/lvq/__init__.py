"""Learning vector quantization, with the parameters of sklvq."""
