"""Answers questions about Stoker's docs with LangChain and three Stoker servers.

Nothing here knows of Stoker: these are LangChain's stock OpenAI and Cohere integrations.

    pip install langchain-openai langchain-cohere langchain-text-splitters numpy
    stoker serve sentence-transformers/all-MiniLM-L6-v2 --port 8001 &
    stoker serve cross-encoder/ms-marco-MiniLM-L6-v2 --port 8002 &
    stoker serve HuggingFaceTB/SmolLM2-135M-Instruct --port 8000 &
    python examples/langchain_rag.py "What does the weight holder do?"

EMBED_URL, RERANK_URL and CHAT_URL name other servers. A larger chat model gives better answers.
"""

import os
import sys
from pathlib import Path

from langchain_cohere import CohereRerank
from langchain_core.documents import Document
from langchain_core.output_parsers import StrOutputParser
from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from langchain_text_splitters import MarkdownTextSplitter

DOCS = Path(__file__).resolve().parent.parent / "docs"

embeddings = OpenAIEmbeddings(
    model="sentence-transformers/all-MiniLM-L6-v2",
    base_url=os.getenv("EMBED_URL", "http://127.0.0.1:8001/v1"),
    api_key="unused",
    # Send text. Otherwise LangChain sends the token ids of OpenAI's tokenizer, not this model's.
    check_embedding_ctx_length=False,
)
reranker = CohereRerank(
    model="cross-encoder/ms-marco-MiniLM-L6-v2",
    base_url=os.getenv("RERANK_URL", "http://127.0.0.1:8002"),
    cohere_api_key="unused",
    top_n=3,
)
chat = ChatOpenAI(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    base_url=os.getenv("CHAT_URL", "http://127.0.0.1:8000/v1"),
    api_key="unused",
    temperature=0,
    max_tokens=100,
)
prompt = ChatPromptTemplate.from_template(
    "{context}\n\nUsing only the text above, answer in one sentence: {question}"
)
chain = prompt | chat | StrOutputParser()

pages = [
    Document(path.read_text(encoding="utf-8"), metadata={"source": path.name})
    for path in sorted(DOCS.glob("*.md"))
]
# The embedding model takes at most 256 tokens, and a table of figures has many for its length.
chunks = MarkdownTextSplitter(chunk_size=400, chunk_overlap=0).split_documents(pages)
store = InMemoryVectorStore.from_documents(chunks, embeddings)
print(f"Indexed {len(chunks)} passages of {len(pages)} pages.")

for question in sys.argv[1:]:
    candidates = store.similarity_search(question, k=20)
    passages = reranker.compress_documents(candidates, question)
    context = "\n\n".join(passage.page_content for passage in passages)
    print(f"\nQ: {question}\nA: {chain.invoke({'context': context, 'question': question})}")
    for passage in passages:
        start = " ".join(passage.page_content.split())[:60]
        print(f"  {passage.metadata['relevance_score']:6.2f} {passage.metadata['source']}: {start}")
