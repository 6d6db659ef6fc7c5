services:
  main:
    environment:
      WORD: ${NOT_SET:-sandbox}
