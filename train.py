"""Train an agent, for example: python train.py algo=qsigma n=4"""

from torchtrace.cli.train import main

if __name__ == "__main__":
    main()
