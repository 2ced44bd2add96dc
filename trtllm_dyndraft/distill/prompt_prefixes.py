"""Prefixes that the target completes into questions. They cover the common kinds of request."""

_KNOWLEDGE = """
What is|What are the|What are some|Why do|Why is|How does|How do|How can I|Who was|Can you explain
Explain the|Explain how|Describe the|Describe a|Compare|Discuss the|What is the difference between
List five|Give me three|Suggest|Analyze the|In physics,|In biology,|In economics,|In history,
In philosophy,|In machine learning,|Outline a|Design a|Create a plan|Provide a|I'm planning|I need
"""
_WRITING = """
Write a short story|Write a poem|Write an email|Write a letter|Write a blog post|Write an essay
Write a dialogue|Write a|Compose a|Draft a|Create a|Help me|You are a|Imagine|Act as|Pretend
"""
_EDITING = """
Rewrite the following|Edit this paragraph:|Correct the grammar:|Summarize this text:|Translate
Make this more formal:|Read the following|Here is a|Given the following|Extract the|Classify the
Convert the following|Return a JSON|Based on this article:
"""
_CODE = """
Write a Python function|Write a Python program|Write a function that|Implement a|Write a C++
Write a JavaScript|Write a Java|Write a SQL|Write a bash|Create a Python class|Write an HTML
Fix the bug in this code:|Explain this code:|In Python, how|Write a program to|Given an array
"""
_MATH = """
Solve|Calculate the|Find the|If a|If you|How many|A store|A farmer|A train|A company|A triangle
There are|Tom has|Maria bought|Sarah|John|What is the probability|Prove that|Let x|Suppose
Consider a|Which of the following|Here is a riddle:
"""

PROMPT_PREFIXES = [
    prefix
    for topic in (_KNOWLEDGE, _WRITING, _EDITING, _CODE, _MATH)
    for line in topic.strip().splitlines()
    for prefix in line.split("|")
]
