"""Rank sentences by how near in meaning they are to the first, on cukern and CuPy.

python notebooks/encode.py sentence-transformers/all-MiniLM-L6-v2 "A cat" "A tax form" "A kitten"
"""

from models.command import errors_in_one_line, parser_for
from models.encoder import SentenceEncoder

if __name__ == "__main__":
    parser = parser_for(__doc__, "a name on the Hugging Face Hub, or a folder")
    parser.add_argument("query")
    parser.add_argument("sentences", nargs="+", metavar="sentence")
    given = parser.parse_args()
    with errors_in_one_line(given.model):
        vectors = SentenceEncoder(given.model, to=given.to)([given.query, *given.sentences])
    vectors /= (vectors**2).sum(axis=1, keepdims=True) ** 0.5
    cosines = (vectors[1:] @ vectors[0]).tolist()
    for cosine, sentence in sorted(zip(cosines, given.sentences, strict=True), reverse=True):
        print(f"{cosine:6.3f}  {sentence}")
