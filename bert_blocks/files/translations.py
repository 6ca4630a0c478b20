"""The usual column names in other languages, by their English name. They are model-written.

Words with two meanings are left out, such as the French "note", which is a score or a remark, and
the Chinese "评价", which is a review or a rating. An underscore stands for a space within a name.
"""

TRANSLATIONS = {
    "id": "序号 序號 编号 編號 番号 번호 순번 № номер número numero nummer nr lp stt رقم ลำดับ",
    "text": "文本 文字 テキスト 텍스트 текст texto texte testo tekst teks metin văn_bản κείμενο "
    "نص النص متن טקסט पाठ टेक्स्ट টেক্সট লেখা ข้อความ",
    "sentence": "句子 语句 語句 文 문장 предложение речення frase oración phrase satz zin zdanie "
    "cümle kalimat câu πρόταση جملة الجملة جمله جملہ משפט वाक्य বাক্য ประโยค",
    "review": "评论 評論 评论内容 評論內容 评价内容 評價內容 レビュー 口コミ 리뷰 후기 отзыв "
    "відгук reseña resenha avis rezension recensione recenzja opinia ulasan مراجعة समीक्षा รีวิว",
    "comment": "留言 コメント 댓글 комментарий коментар comentario commentaire kommentar commento "
    "komentarz komentar yorum bình_luận σχόλιο تعليق التعليق टिप्पणी মন্তব্য ความคิดเห็น",
    "content": "内容 內容 文本内容 文本內容 正文 本文 내용 본문 содержание contenido conteúdo "
    "contenu inhalt contenuto treść içerik nội_dung محتوى المحتوى เนื้อหา",
    "message": "消息 訊息 短信 メッセージ 메시지 сообщение mensaje mensagem nachricht messaggio "
    "wiadomość mesaj pesan tin_nhắn μήνυμα رسالة الرسالة پیام संदेश",
    "utterance": "话语 话术 语料 語料 発話 발화 фраза реплика enunciado énoncé äußerung",
    "title": "标题 標題 タイトル 제목 заголовок título titre titel titolo tytuł başlık judul "
    "tiêu_đề शीर्षक",
    "description": "描述 설명 описание descripción descrição beschreibung descrizione opis الوصف",
    "query": "查询 查詢 クエリ 질의 запрос consulta requête anfrage zapytanie sorgu استعلام",
    "question": "问题 問題 问句 問句 質問 질문 вопрос питання pregunta pergunta frage domanda "
    "vraag pytanie soru pertanyaan câu_hỏi ερώτηση سؤال السؤال שאלה प्रश्न প্রশ্ন คำถาม",
    "context": "上下文 文脈 コンテキスト 문맥 지문 контекст contexto contexte kontext contesto "
    "kontekst bağlam konteks ngữ_cảnh سياق السياق संदर्भ บริบท",
    "passage": "段落 단락 абзац pasaje",
    "answer": "答案 回答 答え 답변 정답 ответ відповідь respuesta resposta réponse antwort "
    "risposta antwoord odpowiedź cevap jawaban câu_trả_lời απάντηση جواب الجواب إجابة الإجابة "
    "پاسخ תשובה उत्तर উত্তর คำตอบ",
    "premise": "前提 전제 premisa premissa prémisse",
    "hypothesis": "假设 假設 仮説 가설 гипотеза hipótesis hipótese hypothèse",
    "source": "原文 원문",
    "translation": "译文 譯文 訳文 번역 перевод traducción tradução traduction übersetzung",
    "summary": "摘要 要約 요약 resumen resumo zusammenfassung",
    "label": "标签 標籤 标注 標註 ラベル 라벨 레이블 метка мітка etiqueta rótulo étiquette etikett "
    "etichetta etykieta etiket nhãn ετικέτα تسمية التسمية برچسب لیبل תווית लेबल লেবেল ป้ายกำกับ",
    "labels": "метки etiquetas rótulos étiquettes etichette etykiety etiketler",
    "category": "类别 類別 分类 分類 カテゴリ カテゴリー 분류 카테고리 범주 категория категорія "
    "categoría catégorie kategorie kategoria kategori danh_mục κατηγορία فئة الفئة تصنيف التصنيف "
    "دسته קטגוריה श्रेणी বিভাগ หมวดหมู่",
    "class": "クラス 클래스 класс клас clase classe klasse klasa sınıf kelas",
    "topic": "主题 主題 话题 話題 トピック 주제 тема tema thème thema temat konu topik chủ_đề "
    "موضوع الموضوع विषय",
    "sentiment": "情感 情感倾向 感情 감성 감정 тональность sentimiento sentimento stimmung duygu "
    "sentimen cảm_xúc المشاعر भावना",
    "emotion": "情绪 情緒 эмоция emoción emoção émotion emozione",
    "intent": "意图 意圖 意図 インテント 의도 인텐트 намерение интент намір intención intenção "
    "intention absicht intento intentie intencja niyet maksud ý_định πρόθεση نية النية כוונה "
    "इरादा เจตนา",
    "score": "分数 分數 得分 相似度 スコア 点数 類似度 점수 유사도 балл puntuación puntaje "
    "pontuação punktzahl punteggio puan skor điểm βαθμολογία درجة الدرجة امتیاز ציון स्कोर अंक "
    "স্কোর คะแนน",
    "rating": "评分 評分 星级 星級 評価 평점 별점 оценка оцінка рейтинг calificación valoración "
    "valutazione ocena تقييم التقييم דירוג रेटिंग",
    "entities": "实体 實體 エンティティ 개체명 сущности entidades entités entitäten",
    "slots": "槽位 スロット 슬롯 слоты",
}
