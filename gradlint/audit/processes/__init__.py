"""Follows a script into the processes that it starts, and gets one report out of them however each ends.

The script runs in the command's own process (`main_process`). Its Python children find `startup/sitecustomize.py` on
their path, which loads `bootstrap`. A child that imports torch waits for a sign of training (`training_signs`), is
watched from then on (`child`), and leaves its report in the run's folder (`journal`), where `merge` picks it up.
"""
