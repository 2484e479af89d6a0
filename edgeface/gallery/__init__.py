"""The gallery file, the people in it, and enrolment."""
