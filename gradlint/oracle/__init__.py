"""The oracle: how much worse is this run than a correctly rounded kernel?"""
