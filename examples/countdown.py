"""A recurrent model whose loop is in the converted file: it counts down from a digit until it says that it is done.

    python examples/countdown.py [OUTPUT.pocket]

Training unrolls a Python loop. The deployed function uses `pg.while_loop`, so how often it runs depends on its input.
"""

import sys

import pocketgraph as pg
from pocketgraph import nn

END, WIDTH, MOST = 10, 32, 11
"""The token after 0, the size of the state, and the length of the longest answer."""


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(END + 1, WIDTH)
        self.cell = nn.GRUCell(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, END + 1)

    def step(self, token, state):
        state = self.cell(self.embedding(token), state)
        return self.head(state), state

    def forward(self, digit):
        def unfinished(count, token, state, said):
            return (token != END) & (count < MOST)

        def advance(count, token, state, said):
            said = pg.where(pg.arange(MOST) == count, token, said)
            scores, state = self.step(token, state)
            return count + 1, scores.argmax(1), state, said

        start = 0, digit, pg.zeros(1, WIDTH), pg.full((MOST,), END)
        count, _, _, said = pg.while_loop(unfinished, advance, start)
        return {"steps": count, "tokens": said}


def train(model):
    sequences = pg.arange(10).unsqueeze(1) - pg.arange(MOST)
    sequences[sequences < 0] = END
    optimizer = pg.optim.Adam(model.parameters(), lr=2e-2)
    for _ in range(30):
        loss, state = 0, None
        for t in range(MOST - 1):
            scores, state = model.step(sequences[:, t], state)
            loss = loss + nn.functional.cross_entropy(scores, sequences[:, t + 1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def main(path="countdown.pocket"):
    pg.manual_seed(0)
    model = Decoder()
    train(model)
    pg.convert(model.eval(), (pg.tensor([3]),)).save(path)

    interpreter = pg.Interpreter(path)
    for digit in 2, 5, 9:
        steps, tokens = interpreter.run([digit]).values()
        print(f"from {digit}: {tokens[:steps].tolist()} in {steps} steps")


if __name__ == "__main__":
    main(*sys.argv[1:2])
