"""One replica on several hosts. The first schedules, and the others run the same steps."""
