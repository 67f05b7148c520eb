"""The `bedrock` dialect: Amazon Bedrock's ConverseStream.

It imports only public names, so it also shows what an adapter outside this package can do.
"""

from spectre_adapters.bedrock._adapter import BedrockAdapter

__all__ = ["BedrockAdapter"]
