import os

# Set before the frameworks are imported, since they read some of these only once.
os.environ.update(
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    PYDANTIC_AI_NO_BANNER="1",
    PYDANTIC_AI_NO_VERSION_CHECK="1",
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    # Otherwise each ChatOpenAI opens a socket, to see which options the kernel takes.
    LANGCHAIN_OPENAI_TCP_KEEPALIVE="0",
)
